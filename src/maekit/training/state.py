"""All that training changes, which is what a checkpoint holds."""

import math
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from maekit.common.errors import require
from maekit.objectives.objective import Objective
from maekit.runtime.devices import Runtime
from maekit.training.optim.optimiser import Optimiser
from maekit.training.optim.schedule import OptimConfig

_EMA_WARMUP_POWER = 0.75


class TrainState:
    """The step, the weights with their optimiser and moving average, and the best weights so far."""

    def __init__(self, objective: Objective, optim: OptimConfig, runtime: Runtime, ema: float | None = None) -> None:
        self.step = 0
        self.objective = objective
        self.optimiser = Optimiser(objective, optim, runtime)
        self.ema = ema and ModelEmaV3(objective.network, ema, use_warmup=True, warmup_power=_EMA_WARMUP_POWER)
        self.best: dict[str, Any] | None = None  # in every checkpoint, so that pruning cannot lose it
        self.skipped_in_a_row = torch.zeros((), dtype=torch.int64, device=runtime.device)
        self._norm_statistics = [
            buffer for name, buffer in objective.named_buffers() if ".running_" in name and buffer.ndim == 1
        ]
        self._statistics_before: Tensor | None = None

    @property
    def network(self) -> nn.Module:
        """The weights to validate and keep: the moving average, if there is one."""
        return self.ema.module if self.ema else self.objective.network

    def begin_step(self) -> None:
        if self._norm_statistics:
            self._statistics_before = parameters_to_vector(self._norm_statistics)

    def update(self, lr: float) -> Tensor:
        """Apply the gradients, and return their norm. If that is not finite, the step is skipped."""
        grad_norm = self.optimiser.step(lr)
        applied = grad_norm.isfinite()
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * ~applied
        if self._statistics_before is not None:  # batch norms forget a skipped step too
            statistics = parameters_to_vector(self._norm_statistics)
            self._set_statistics(torch.where(applied, statistics, self._statistics_before))
            self._statistics_before = None
        self.step += 1
        if self.ema:
            self.ema.update(self.objective.network, self.step)
        return grad_norm

    def abandon_step(self) -> None:
        if self._statistics_before is not None:
            self._set_statistics(self._statistics_before)

    def _set_statistics(self, values: Tensor) -> None:
        torch._foreach_copy_(self._norm_statistics, values.split([len(buffer) for buffer in self._norm_statistics]))

    def keep_if_best(self, score: tuple[float, ...] | None) -> None:
        """Without a score, the last weights are the ones to keep."""
        if score is None:
            self.best = None
        elif all(map(math.isfinite, score)) and (self.best is None or score > self.best["merit"]):
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.network.state_dict().items()}
            self.best = {"step": self.step, "merit": score, "weights": weights}  # as version 1 checkpoints name them

    def load_final_weights(self) -> None:
        """Put the best weights, or else the last, into the objective's network."""
        weights = self.best["weights"] if self.best else self.network.state_dict()
        finite = all(tensor.isfinite().all() for tensor in weights.values())
        require(finite, "The weights are not finite, so no model was saved. Try a lower --optim.lr.")
        self.objective.network.load_state_dict(weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "objective": dict(self.objective.state_dict()),
            "average": dict(self.network.state_dict()) if self.ema else None,
            "best": self.best,
            **self.optimiser.state_dict(),
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.step = stored["step"]
        self.best = stored["best"]
        self.objective.load_state_dict(stored["objective"])
        if self.ema:
            self.network.load_state_dict(stored["average"])
        self.optimiser.load_state_dict(stored)
