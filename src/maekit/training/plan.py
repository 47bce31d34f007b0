"""What a stage hands to `fit`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from maekit.batch import Batch
from maekit.console import say
from maekit.data.source import Source
from maekit.data.stream import Stream
from maekit.engine.loop import Validation
from maekit.engine.run_folder import RunFolder
from maekit.report.page import Findings
from maekit.training.backbone import StartingModel
from maekit.training.config import TrainConfig


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is particular to one stage."""

    stage: str
    start: StartingModel
    objective: Any
    streams: Sequence[Stream]
    prepare: Callable[[Batch], Batch]
    conclude: Callable[[RunFolder], Findings]  # called on every process, with the final weights in place
    val: Source | None = None
    validate: Callable[[nn.Module], Validation] | None = None
    steps_per_epoch: float | None = None  # by default, one pass over the first stream
    replayed_steps: int | None = None
    identity: Mapping[str, str] = field(default_factory=dict)
    summary: Mapping[str, str] = field(default_factory=dict)
    lineage: Mapping[str, Any] = field(default_factory=dict)


def fitted_batch_size(config: TrainConfig, images: int) -> int:
    """No larger than the data, so that an epoch is at least one step."""
    if config.batch_size > images:
        say(f"The batch of {config.batch_size} is cut to the {images} images that there are.")
    return min(config.batch_size, images)
