"""From gradients to new weights: parameter groups, loss scaling, clipping and skipping."""

from collections.abc import Iterable
from typing import Any

import torch
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from maekit.objectives.objective import Objective
from maekit.runtime.devices import Runtime
from maekit.training.optim.algorithms import Lars, Muon
from maekit.training.optim.schedule import OptimConfig

Groups = list[dict[str, Any]]


class Optimiser:
    """One or two algorithms that step together, such as AdamW and Muon."""

    def __init__(self, objective: Objective, config: OptimConfig, runtime: Runtime) -> None:
        self.clip = config.clip
        self.parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self.algorithms = _algorithms(objective, config, runtime)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    @property
    def names(self) -> list[str]:
        return [type(algorithm).__name__ for algorithm in self.algorithms]

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, lr: float) -> Tensor:
        """Returns the gradient's norm. If that is not finite, no weight changes, on any process."""
        for algorithm in self.algorithms:
            self.scaler.unscale_(algorithm)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
        if self.clip:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm, foreach=True)
        for algorithm in self.algorithms:
            for group in algorithm.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1)
            algorithm.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
            algorithm.step()
            algorithm.zero_grad()
        self.scaler.update()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"optimisers": [each.state_dict() for each in self.algorithms], "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for algorithm, stored in zip(self.algorithms, state["optimisers"], strict=True):
            algorithm.load_state_dict(stored)
        if state["scaler"]:  # empty if the run began in another precision
            self.scaler.load_state_dict(state["scaler"])


def _algorithms(objective: Objective, config: OptimConfig, runtime: Runtime) -> list[Optimizer]:
    groups = _parameter_groups(objective, config)
    if config.name == "lars":
        return [Lars(groups)]
    for_muon, for_adamw = _partition(groups, _matrices(objective, config) if config.name == "muon" else [])
    adamw = AdamW(for_adamw, betas=config.betas, fused=True)
    dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
    if not for_muon:
        return [adamw]
    return [adamw, Muon(for_muon, dtype, config.muon_momentum, runtime.rank, runtime.world_size)]


def later_convolutions(objective: Objective) -> list[Tensor]:
    """The weights of all but the first, which reads pixels, and the depthwise ones."""
    return [each.weight for each in objective.network.modules() if isinstance(each, nn.Conv2d) and each.groups == 1][1:]


def _matrices(objective: Objective, config: OptimConfig) -> list[Tensor]:
    layers = objective.named_modules()
    in_blocks = [layer.weight for name, layer in layers if isinstance(layer, nn.Linear) and "blocks." in name]
    return in_blocks + (later_convolutions(objective) if config.muon_convolutions else [])


def _parameter_groups(objective: Objective, config: OptimConfig) -> Groups:
    """Stored checkpoints depend on the order of these groups."""
    network = objective.network
    exempt = network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()
    if config.layer_decay < 1:
        groups = param_groups_layer_decay(
            network, config.weight_decay, no_weight_decay_list=exempt, layer_decay=config.layer_decay
        )
    else:
        groups = param_groups_weight_decay(network, config.weight_decay, no_weight_decay_list=exempt)
    other_layers = nn.ModuleList(module for module in objective.children() if module is not network)
    groups += param_groups_weight_decay(other_layers, config.weight_decay)

    head, rest = _partition(groups, objective.head_parameters() if config.head_scale != 1 else [])
    return rest + [group | {"lr_scale": config.head_scale} for group in head]


def _partition(groups: Groups, chosen: Iterable[Tensor]) -> tuple[Groups, Groups]:
    """The groups with only the chosen parameters, and with only the others. Empty groups are left out."""
    ids = set(map(id, chosen))
    inside = [group | {"params": [p for p in group["params"] if id(p) in ids]} for group in groups]
    outside = [group | {"params": [p for p in group["params"] if id(p) not in ids]} for group in groups]
    return [group for group in inside if group["params"]], [group for group in outside if group["params"]]
