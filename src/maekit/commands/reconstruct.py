"""The `reconstruct` command."""

from dataclasses import dataclass, field
from typing import Any

from maekit.cli.command import Command
from maekit.commands.misfits import name_misfits
from maekit.common.console import say
from maekit.common.errors import require
from maekit.common.files import atomic
from maekit.common.outputs import mark_output, output_file
from maekit.common.settings import MAIN, Given
from maekit.data.loading.profile import Profile
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.sources import EVALUATION, Sources
from maekit.inference.predictor import Predictor
from maekit.models.load import load_model
from maekit.objectives.pretrained import masked_objective
from maekit.report.figures import reconstructions
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import single_process

_MAX_IMAGES = 256


@dataclass(frozen=True, kw_only=True)
class ReconstructConfig:
    """Draw images as they are, masked and rebuilt, side by side."""

    model: Given = field(metadata=MAIN)
    """A pretrained model with its decoder: a run folder, a model folder, a checkpoint file or a Hub id."""
    data: Given = field(metadata=MAIN)
    """The images to choose from."""
    out: Given | None = field(default=None, metadata=MAIN)
    """A .png file. In Python, without it, the picture is returned."""
    count: int = 8
    """How many images, spread over the source."""
    mask_ratio: float | None = None
    """The share of each image that is hidden. By default, as in pretraining."""
    seed: int = 0
    """Decides the masks."""
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        require(0 < self.count <= _MAX_IMAGES, f"--count must be from 1 to {_MAX_IMAGES}.")


def run(config: ReconstructConfig) -> Any:
    sources = Sources(config.source)
    source = sources.open(config.data, EVALUATION)
    out = None if config.out is None else output_file(config.out, ".png", sources.files)
    model = load_model(config.model)
    require(model.decoder, f"{config.model} has no decoder. Name a model that `maekit mae` or `maekit simmim` made.")
    name_misfits(source, model.spec.preprocessing, Profile(source, config.count), check_fit=False)
    with single_process(DeviceConfig(), "reconstruct") as runtime:
        objective = masked_objective(model, config.mask_ratio).to(runtime.device)
        picture = reconstructions(objective, Predictor(model, runtime), source, config.count, config.seed)
    if out is None:
        return picture
    with atomic(out) as scratch:
        picture.save(scratch, "PNG")
    mark_output(out)
    say(f"Wrote {out}: {model.spec.preprocessing.describe()}.")
    return out


reconstruct = Command("reconstruct", ReconstructConfig, run, needs_out=True)
