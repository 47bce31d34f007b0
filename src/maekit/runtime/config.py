"""The settings of where a command runs."""

from dataclasses import dataclass, field
from typing import Literal

from maekit.common.errors import require, require_positive
from maekit.common.settings import EXECUTION


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    precision: Literal["auto", "bf16", "fp16", "fp32"] = field(default="auto", metadata=EXECUTION)
    """`auto` is bf16 where the hardware has it, fp16 on older GPUs and fp32 on other CPUs."""
    workers: int | None = field(default=None, metadata=EXECUTION)
    """Loader processes for each device. By default, what the cores allow."""
    threads: int | None = field(default=None, metadata=EXECUTION)
    """Compute threads for each process. By default, its share of the cores."""

    def __post_init__(self) -> None:
        require(self.workers is None or self.workers >= 0, "--workers cannot be negative.")
        require_positive(self, "threads")
