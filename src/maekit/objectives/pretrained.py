"""A pretrained model as its masked objective, and pictures of what it rebuilds."""

from dataclasses import replace

from PIL import Image

from maekit.common.errors import abridged, require
from maekit.data.sources.source import Source
from maekit.inference.predictor import Predictor
from maekit.models.spec import Model, load_strictly
from maekit.objectives.mae.decoders import DecoderConfig
from maekit.objectives.mae.model import MaskedAutoencoder
from maekit.objectives.masking import MaskedObjective
from maekit.objectives.simmim import SimMIM
from maekit.report.pictures import side_by_side


def masked_model(model: Model, mask_ratio: float | None = None, predict_ratio: float | None = None) -> MaskedObjective:
    """The pretraining objective that a model's spec describes, with the model's decoder weights if it has any."""
    settings = model.spec.pretraining
    assert settings is not None
    ratio = settings["mask_ratio"] if mask_ratio is None else mask_ratio
    objective: MaskedObjective
    if settings["method"] == "simmim":
        objective = SimMIM(model.network, ratio)
    else:
        decoder = DecoderConfig(**settings["decoder"])
        objective = MaskedAutoencoder(model.network, decoder, ratio, settings["norm_pix_loss"], predict_ratio)
    if model.decoder:
        load_strictly(objective.decoder, model.decoder, "The stored decoder")
    return objective


def draw_reconstructions(
    objective: MaskedObjective, predictor: Predictor, source: Source, count: int, seed: int
) -> Image.Image:
    batch = predictor.pick(source, source.spread(count))
    require(len(batch), f"None of the chosen images can be read: {abridged(batch.unreadable.items(), 2)}.")
    masked, rebuilt = objective.eval().reconstruct(replace(batch, seeds=batch.seeds + seed * source.count))
    return side_by_side([predictor.normaliser.undo(images) for images in (batch.images, masked, rebuilt)])
