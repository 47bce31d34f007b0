"""The `reconstruct` stage."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from maekit.apply.inference import ApplyConfig, Inference, output_file, start_alone
from maekit.console import say
from maekit.data.discover import EVALUATION, open_source
from maekit.data.source import Source
from maekit.errors import require, some
from maekit.files import atomic
from maekit.models.load import load_model
from maekit.models.spec import Model, load_strictly
from maekit.objectives.decoders import DecoderConfig
from maekit.objectives.mae import MaskedAutoencoder
from maekit.objectives.patches import MaskedModel
from maekit.objectives.simmim import SimMIM
from maekit.report.pictures import side_by_side
from maekit.stage import Stage

_MOST_IMAGES = 256


@dataclass(frozen=True, kw_only=True)
class ReconstructConfig(ApplyConfig):
    """Draw images as they are, masked and rebuilt, side by side."""

    out: str
    """A .png file."""
    count: int = 8
    """How many images, spread over the source."""
    mask_ratio: float | None = None
    """By default, as in pretraining."""
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.count <= _MOST_IMAGES, f"--count must be from 1 to {_MOST_IMAGES}.")


def run(config: ReconstructConfig) -> Path:
    out = output_file(config.out, ".png", config.data)
    runtime, source = start_alone(config, "reconstruct"), open_source(config.data, config.source, EVALUATION)
    model = load_model(config.model)
    require(model.decoder, f"{config.model} has no decoder. Name a model that `maekit mae` or `maekit simmim` made.")
    objective = masked_model(model, config.mask_ratio).to(runtime.device)
    with atomic(out) as scratch:
        draw_reconstructions(objective, Inference(model, runtime), source, config.count, config.seed).save(
            scratch, "PNG"
        )
    say(f"Wrote {out}.")
    return out


def masked_model(model: Model, mask_ratio: float | None = None, predict_ratio: float | None = None) -> MaskedModel:
    """The pretraining objective that a model's spec describes, with the model's decoder weights if it has any."""
    settings = model.spec.pretraining or {}
    ratio = settings["mask_ratio"] if mask_ratio is None else mask_ratio
    objective: MaskedModel
    if settings["method"] == "simmim":
        objective = SimMIM(model.network, ratio)
    else:
        decoder = DecoderConfig(**settings["decoder"])
        objective = MaskedAutoencoder(model.network, decoder, ratio, settings["norm_pix_loss"], predict_ratio)
    if model.decoder:
        load_strictly(objective.decoder, model.decoder, "The stored decoder")
    return objective


def spread(source: Source, count: int) -> list[int]:
    """Positions across a source. Of remote shards only the first is used, to spare downloads."""
    reach = source.shards[0].count if source.shards[0].cache_share else source.count
    return np.linspace(0, reach - 1, min(count, reach)).astype(int).tolist()


def draw_reconstructions(
    objective: MaskedModel, inference: Inference, source: Source, count: int, seed: int
) -> Image.Image:
    batch = inference.pick(source, spread(source, count))
    require(len(batch), f"None of the chosen images can be read: {some(batch.unreadable.items(), 2)}.")
    masked, rebuilt = objective.eval().reconstruct(replace(batch, seeds=batch.seeds + seed * source.count))
    return side_by_side([inference.normaliser.undo(images) for images in (batch.images, masked, rebuilt)])


reconstruct = Stage("reconstruct", ReconstructConfig, run)
