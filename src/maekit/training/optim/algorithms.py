"""Muon and LARS. Like torch's fused AdamW, they skip a step when `found_inf` is 1, without asking the device."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_STACKED_ELEMENTS = 2**22  # on a CPU


class Skippable(Optimizer):
    found_inf: Tensor

    def momentum(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        return state["momentum"]


class Muon(Skippable):
    """Orthogonalised momentum (Jordan et al., 2024), scaled to the size of AdamW's updates (Liu et al., 2025).

    Matrices of one shape are orthogonalised together, which is much quicker for small ones. Each process does
    a share of them, and all keep the whole momentum.
    """

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        dtype: torch.dtype,
        momentum: float = 0.95,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.rank, self.world_size = rank, world_size
        self.dtype, self.beta = dtype, momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        finite = 1 - self.found_inf
        by_shape = defaultdict(list)
        for group in self.param_groups:
            for parameter in group["params"]:
                by_shape[parameter.shape].append((parameter, group))
        for shape, members in by_shape.items():
            fitting_cache = max(1, _STACKED_ELEMENTS // shape.numel()) * self.world_size
            together = fitting_cache if finite.is_cpu else len(members)
            for start in range(0, len(members), together):
                self._update(members[start : start + together], finite)

    def _update(self, members: list[tuple[Any, dict[str, Any]]], finite: Tensor) -> None:
        gradients = torch.stack([parameter.grad for parameter, _ in members]).nan_to_num_(0, 0, 0)
        momenta = [self.momentum(parameter) for parameter, _ in members]
        averaged = torch.stack(momenta).lerp_(gradients, finite * (1 - self.beta))
        torch._foreach_copy_(momenta, averaged.unbind())
        updates = self._orthogonalise(gradients.lerp_(averaged, self.beta).flatten(2).to(self.dtype))
        updates = gradients.copy_(updates.reshape_as(gradients)).mul_(finite * 0.2 * max(updates.shape[1:]) ** 0.5)
        for (parameter, group), update in zip(members, updates, strict=True):
            parameter.sub_(update.addcmul_(parameter, finite, value=group["weight_decay"]), alpha=group["lr"])

    def _orthogonalise(self, matrices: Tensor) -> Tensor:
        if self.world_size == 1:
            return orthogonalise(matrices)
        own = slice(self.rank, None, self.world_size)
        updates = torch.zeros_like(matrices)
        if self.rank < len(matrices):
            updates[own] = orthogonalise(matrices[own])
        torch.distributed.all_reduce(updates)
        return updates


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of (N, rows, columns) matrices near 1."""
    (a, b, c), tall = _NEWTON_SCHULZ, matrices.shape[1] > matrices.shape[2]
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices.mT @ matrices if tall else matrices @ matrices.mT  # the smaller of the two
        factor = gram.baddbmm(gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        matrices = matrices @ factor if tall else factor @ matrices
    return matrices


class Lars(Skippable):
    """SGD with momentum whose step for each matrix is in proportion to its norm (You et al., 2017)."""

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float = 0.9, trust: float = 0.001) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.beta, self.trust = momentum, trust

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        finite = 1 - self.found_inf
        for group in self.param_groups:
            for parameter in group["params"]:
                update = parameter.grad.nan_to_num(0, 0, 0).add_(parameter, alpha=group["weight_decay"])
                if parameter.ndim > 1:
                    norms = parameter.norm(), update.norm()
                    update *= torch.where(norms[0] * norms[1] > 0, self.trust * norms[0] / norms[1], 1)
                momentum = self.momentum(parameter)
                momentum.lerp_(self.beta * momentum + update, finite)
                parameter.sub_(momentum * finite, alpha=group["lr"])
