"""From a saved encoder and decoder back to the objective that trained them."""

from maekit.models.spec import Model
from maekit.objectives.mae.model import MaskedAutoencoder
from maekit.objectives.masking import MaskedObjective
from maekit.objectives.simmim import SimMIM


def masked_objective(model: Model, mask_ratio: float | None = None) -> MaskedObjective:
    settings = model.spec.pretraining
    assert settings is not None
    kind = MaskedAutoencoder if settings["method"] == MaskedAutoencoder.method else SimMIM
    objective = kind.from_spec(model, settings["mask_ratio"] if mask_ratio is None else mask_ratio)
    objective.load_decoder(model.decoder)
    return objective
