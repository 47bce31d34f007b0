"""What a stage hands to `fit`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from maekit.common.console import say
from maekit.data.batch import Batch
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.source import Source
from maekit.report.page import Report
from maekit.training.backbone import StartingModel
from maekit.training.config import TrainConfig
from maekit.training.run_folder import RunFolder
from maekit.training.trainer import Validation


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is particular to one stage."""

    stage: str
    start: StartingModel
    objective: Any
    samplers: Sequence[Sampler]
    prepare: Callable[[Batch], Batch]
    conclude: Callable[[RunFolder], Report]  # called on every process, with the final weights in place
    val: Source | None = None
    validate: Callable[[nn.Module], Validation] | None = None
    steps_per_epoch: float | None = None  # by default, one pass over the first sampler
    replayed_steps: int | None = None
    identity: Mapping[str, str] = field(default_factory=dict)
    summary: Mapping[str, str] = field(default_factory=dict)
    lineage: Mapping[str, Any] = field(default_factory=dict)


def fitted_batch_size(config: TrainConfig, images: int) -> int:
    """No larger than the data, so that an epoch is at least one step."""
    if config.batch_size > images:
        say(f"The batch of {config.batch_size} is cut to the {images} images that there are.")
    return min(config.batch_size, images)
