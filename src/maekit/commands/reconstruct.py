"""The `reconstruct` stage."""

from dataclasses import dataclass, field
from pathlib import Path

from maekit.cli.command import Command
from maekit.common.console import say
from maekit.common.errors import require
from maekit.common.files import atomic, output_file
from maekit.data.sources.discover import EVALUATION, open_source
from maekit.data.sources.source import SourceOptions
from maekit.inference.predictor import Predictor, start_alone
from maekit.models.load import load_model
from maekit.objectives.pretrained import draw_reconstructions, masked_model
from maekit.runtime.devices import DeviceConfig

_MOST_IMAGES = 256


@dataclass(frozen=True, kw_only=True)
class ReconstructConfig:
    """Draw images as they are, masked and rebuilt, side by side."""

    model: str
    """A pretrained model with its decoder: a run folder, a model folder, a checkpoint file or a Hub id."""
    data: str
    out: str
    """A .png file."""
    count: int = 8
    """How many images, spread over the source."""
    mask_ratio: float | None = None
    """By default, as in pretraining."""
    seed: int = 0
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        require(0 < self.count <= _MOST_IMAGES, f"--count must be from 1 to {_MOST_IMAGES}.")


def run(config: ReconstructConfig) -> Path:
    out = output_file(config.out, ".png", config.data)
    runtime, source = start_alone(DeviceConfig(), "reconstruct"), open_source(config.data, config.source, EVALUATION)
    model = load_model(config.model)
    require(model.decoder, f"{config.model} has no decoder. Name a model that `maekit mae` or `maekit simmim` made.")
    objective = masked_model(model, config.mask_ratio).to(runtime.device)
    with atomic(out) as scratch:
        draw_reconstructions(objective, Predictor(model, runtime), source, config.count, config.seed).save(
            scratch, "PNG"
        )
    say(f"Wrote {out}.")
    return out


reconstruct = Command("reconstruct", ReconstructConfig, run)
