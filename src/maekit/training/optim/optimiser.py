"""From gradients to new weights: parameter groups, the schedule, loss scaling, clipping and skipping."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from maekit.common.errors import require
from maekit.models.heads import heads
from maekit.runtime.devices import Runtime
from maekit.training.optim.algorithms import Lars, Muon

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
    warmup_epochs: float = 5
    """Cut to a fifth of the run, if it would be longer."""
    schedule: Literal["cosine", "linear", "step"] = "cosine"
    """`step` holds the peak, then drops to a tenth for the last eighth of the run."""
    min_lr: float = 0.0
    """Where the cosine or the line ends."""
    layer_decay: float = 1.0
    """Each layer's learning rate is this share of the next layer's."""
    head_scale: float = 1.0
    """The head's learning rate is this many times the rest's. A new head needs more in a short run."""
    clip: float | None = None
    """The largest norm of the gradient."""
    muon_momentum: float = 0.95
    """Only for `muon`. `betas` is only for AdamW."""

    def __post_init__(self) -> None:
        for name in ("lr", "base_lr", "weight_decay", "warmup_epochs", "min_lr", "head_scale"):
            require((getattr(self, name) or 0) >= 0, f"--optim.{name} cannot be negative.")
        require(all(0 <= beta < 1 for beta in self.betas), "--optim.betas must be at least 0 and below 1.")
        require(0 <= self.muon_momentum < 1, "--optim.muon_momentum must be at least 0 and below 1.")
        require(0 < self.layer_decay <= 1, "--optim.layer_decay must be above 0 and at most 1.")
        require(self.clip is None or self.clip > 0, "--optim.clip must be positive, or null for none.")


@dataclass(frozen=True)
class Schedule:
    config: OptimConfig
    batch_size: int
    steps: int
    steps_per_epoch: float

    @property
    def peak(self) -> float:
        return self.config.base_lr * self.batch_size / 256 if self.config.lr is None else self.config.lr

    def __call__(self, step: int) -> float:
        """The learning rate once `step` steps are done. It is never zero, so every step counts."""
        warmup = int(min(self.config.warmup_epochs * self.steps_per_epoch, _LONGEST_WARMUP * self.steps))
        if step < warmup:
            return self.peak * (step + 1) / warmup
        if self.config.schedule == "step":
            return self.peak * (0.1 if step >= _STEP_DECAY_AT * self.steps else 1)
        floor, done = min(self.config.min_lr, self.peak), (step - warmup) / (self.steps - warmup)
        left = 1 - done if self.config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return floor + (self.peak - floor) * left


class Optimiser:
    def __init__(self, objective: Any, config: OptimConfig, runtime: Runtime) -> None:
        self.clip = config.clip
        self.parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self.optimisers = _optimisers(objective, config, runtime)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, lr: float) -> Tensor:
        """Returns the gradient's norm. If that is not finite, no weight changes, on any process."""
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
        if self.clip:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm, foreach=True)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1)
            optimiser.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
            optimiser.step()
            optimiser.zero_grad()
        self.scaler.update()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"optimisers": [each.state_dict() for each in self.optimisers], "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimiser, stored in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(stored)
        if state["scaler"]:  # empty if the run began in another precision
            self.scaler.load_state_dict(state["scaler"])


def _optimisers(objective: Any, config: OptimConfig, runtime: Runtime) -> list[Optimizer]:
    network = objective.network
    exempt = network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()
    beside = nn.ModuleList(module for module in objective.children() if module is not network)
    if config.layer_decay < 1:
        groups = param_groups_layer_decay(
            network, config.weight_decay, no_weight_decay_list=exempt, layer_decay=config.layer_decay
        )
    else:
        groups = param_groups_weight_decay(network, config.weight_decay, no_weight_decay_list=exempt)
    groups += param_groups_weight_decay(beside, config.weight_decay)

    matrices = {
        id(layer.weight)
        for name, layer in objective.named_modules()
        if config.name == "muon" and isinstance(layer, nn.Linear) and "blocks." in name
    }

    head = {id(parameter) for layer in heads(network) for parameter in layer.parameters()}
    if config.head_scale != 1:
        boosted = [{**g, "lr_scale": config.head_scale} for g in _keeping(groups, lambda key: key in head)]
        groups = _keeping(groups, lambda key: key not in head) + boosted
    for_muon, others = _keeping(groups, lambda key: key in matrices), _keeping(groups, lambda key: key not in matrices)

    if config.name == "lars":
        return [Lars(others)]
    adamw = AdamW(others, betas=config.betas, fused=True)
    dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
    return [adamw, Muon(for_muon, dtype, config.muon_momentum)] if for_muon else [adamw]


def _keeping(groups: list[dict[str, Any]], wanted: Callable[[int], bool]) -> list[dict[str, Any]]:
    """The groups, with only the parameters whose ids are wanted."""
    narrowed = ({**group, "params": [p for p in group["params"] if wanted(id(p))]} for group in groups)
    return [group for group in narrowed if group["params"]]
