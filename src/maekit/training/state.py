"""One optimiser step of any objective, and the state that it changes."""

import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from maekit.data.batch import Batch
from maekit.runtime.devices import Runtime
from maekit.training.optim.optimiser import OptimConfig, Optimiser

_EMA_WARMUP_POWER = 0.75
_MOST_GRAPHS = 1024  # one for each drop rate, image size and size of part


class Learner:
    """An objective is a module from a batch to {"loss": ..., ...}, whose `network` is a plain timm model."""

    def __init__(
        self,
        objective: Any,
        optim: OptimConfig,
        runtime: Runtime,
        ema: float | None = None,
        compiled: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self.objective, self.runtime, self._cuda_graphs = objective, runtime, cuda_graphs
        self.updater = Optimiser(objective, optim, runtime)
        self.average = ema and ModelEmaV3(objective.network, ema, use_warmup=True, warmup_power=_EMA_WARMUP_POWER)
        self.skipped_in_a_row = torch.zeros((), dtype=torch.int64, device=runtime.device)
        self._statistics = [
            buffer for name, buffer in objective.named_buffers() if ".running_" in name and buffer.ndim == 1
        ]
        if compiled:
            compile_blocks(objective, mode="reduce-overhead" if cuda_graphs else None)
        self._shared = runtime.accelerator.prepare_model(objective) if runtime.world_size > 1 else objective

    @property
    def network(self) -> nn.Module:
        """The weights to validate and keep."""
        return self.average.module if self.average else self.objective.network

    def step(self, parts: Iterable[Batch], count: int, batch_size: int, step: int, lr: float) -> dict[str, Tensor]:
        """Learn from `count` parts of a global batch. The mean of the results over processes is that batch's."""
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        means: dict[str, Any] = defaultdict(float)
        statistics = parameters_to_vector(self._statistics) if self._statistics else None
        for number, batch in enumerate(parts, 1):
            weight = len(batch) * self.runtime.world_size / batch_size
            # Gradients cross between processes once, with the last part.
            with self.runtime.accelerator.no_sync(self._shared) if number < count else nullcontext():
                with self.runtime.autocast():
                    losses = self._shared(batch)
                self.updater.backward(losses["loss"] * weight)
            for name, loss in losses.items():
                means[name] += loss.detach() * weight
        means["grad_norm"] = self.updater.step(lr)
        applied = means["grad_norm"].isfinite()
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * ~applied
        if statistics is not None:  # batch norms forget a skipped step too
            kept = torch.where(applied, parameters_to_vector(self._statistics), statistics)
            torch._foreach_copy_(self._statistics, kept.split([len(buffer) for buffer in self._statistics]))
        if self.average:
            self.average.update(self.objective.network, step + 1)
        return means

    def state_dict(self) -> dict[str, Any]:
        return {
            "objective": dict(self.objective.state_dict()),
            "average": dict(self.network.state_dict()) if self.average else None,
            **self.updater.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.objective.load_state_dict(state["objective"])
        if self.average:
            self.network.load_state_dict(state["average"])
        self.updater.load_state_dict(state)


def can_compile(runtime: Runtime) -> bool:
    if not (shutil.which("g++") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        return False
    return not runtime.on_gpu or (
        torch.cuda.get_device_capability(runtime.device)[0] >= 7 and bool(find_spec("triton"))
    )


def compile_blocks(objective: nn.Module, **options: Any) -> None:
    """Blocks of one shape and drop rate share a graph, so this takes seconds where a whole model takes minutes."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _MOST_GRAPHS
    for module in objective.modules():
        if type(module).__name__.endswith("Block") and hasattr(module, "attn"):
            module.compile(dynamic=False, **options)
