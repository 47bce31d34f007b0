"""The optimiser's settings, and the learning rate of each step."""

import math
from dataclasses import dataclass
from typing import Literal

from maekit.common.errors import require

_LONGEST_WARMUP = 0.2  # of the run
_STEP_DECAY_AT = 7 / 8


@dataclass(frozen=True)
class OptimConfig:
    """The optimiser and its schedule."""

    name: Literal["adamw", "muon", "lars"] = "adamw"
    """`muon` updates the matrices inside transformer blocks, and leaves the rest to AdamW."""
    lr: float | None = None
    """The peak learning rate. It beats `base_lr`."""
    base_lr: float = 1.5e-4
    """The peak learning rate per 256 images of the batch."""
    weight_decay: float = 0.05
    """Not applied to biases, norms, positions and class tokens."""
    betas: tuple[float, float] = (0.9, 0.999)
    """The decay rates of AdamW's two moments."""
    warmup_epochs: float = 5
    """How long the learning rate takes to rise to its peak. It is cut to a fifth of the run, if it would be longer."""
    schedule: Literal["cosine", "linear", "step"] = "cosine"
    """`step` holds the peak, then drops to a tenth for the last eighth of the run."""
    min_lr: float = 0.0
    """The learning rate at the end of the cosine or linear schedule."""
    layer_decay: float = 1.0
    """Each layer's learning rate is this share of the next layer's."""
    head_scale: float = 1.0
    """The head's learning rate is this many times the rest's. A new head needs more in a short run."""
    clip: float | None = None
    """The largest norm of the gradient."""
    muon_momentum: float = 0.95
    """The decay rate of Muon's momentum."""
    muon_convolutions: bool = False
    """Let Muon also update a CNN's convolutions, after the first."""

    def __post_init__(self) -> None:
        for name in ("lr", "base_lr", "weight_decay", "warmup_epochs", "min_lr", "head_scale"):
            require((getattr(self, name) or 0) >= 0, f"--optim.{name} cannot be negative.")
        require(all(0 <= beta < 1 for beta in self.betas), "--optim.betas must be at least 0 and below 1.")
        require(0 <= self.muon_momentum < 1, "--optim.muon_momentum must be at least 0 and below 1.")
        require(0 < self.layer_decay <= 1, "--optim.layer_decay must be above 0 and at most 1.")
        require(self.clip is None or self.clip > 0, "--optim.clip must be positive, or null for none.")


@dataclass(frozen=True)
class Schedule:
    """The length of a run, and its learning rate by step."""

    config: OptimConfig
    batch_size: int
    steps: int
    steps_per_epoch: float

    @property
    def peak(self) -> float:
        return self.config.base_lr * self.batch_size / 256 if self.config.lr is None else self.config.lr

    @property
    def warmup_is_cut(self) -> bool:
        return self.config.warmup_epochs * self.steps_per_epoch > _LONGEST_WARMUP * self.steps

    @property
    def warmup_steps(self) -> int:
        return int(min(self.config.warmup_epochs * self.steps_per_epoch, _LONGEST_WARMUP * self.steps))

    def __call__(self, step: int) -> float:
        """The learning rate once `step` steps are done. It is never zero, so every step counts."""
        warmup = self.warmup_steps
        if step < warmup:
            return self.peak * (step + 1) / warmup
        if self.config.schedule == "step":
            return self.peak * (0.1 if step >= _STEP_DECAY_AT * self.steps else 1)
        floor = min(self.config.min_lr, self.peak)
        done = (step - warmup) / (self.steps - warmup)
        left = 1 - done if self.config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return floor + (self.peak - floor) * left
