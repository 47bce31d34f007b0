"""Splitting the global batch among processes, and each share into microbatches that fit in memory."""

import math
from itertools import pairwise
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from maekit.common.errors import MaekitError, first_line, require
from maekit.data.batch import Batch
from maekit.objectives.objective import Objective
from maekit.runtime.devices import Runtime

_BYTES_PER_PARAMETER = 28  # weights, their low-precision copy, gradients, two moments, an average and scratch space
_ACTIVATION_SHARE = 0.5  # of what is left; the backward pass and the allocator need room too
_CPU_ACTIVATION_BYTES = 2 * 2**30  # a CPU gains nothing from more
_WORKING_COPIES = 8
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def split_batch(batch_size: int, rank: int, world_size: int, limit: int) -> list[slice]:
    """This process's rows of the global batch, in microbatches of about `limit` rows at the most.

    They start on even rows where they can, so that the pairs that mixup blends stay together.
    """
    require(
        batch_size >= world_size,
        f"A batch of {batch_size} cannot be shared among {world_size} processes. Raise --batch_size, or use fewer.",
    )
    unit = 2 if keeps_pairs(batch_size, world_size, limit) else 1
    units = batch_size // unit
    first, last = units * rank // world_size, units * (rank + 1) // world_size
    count = math.ceil((last - first) / (limit // unit))
    bounds = [unit * (first + (last - first) * index // count) for index in range(count + 1)]
    if rank == world_size - 1:
        bounds[-1] = batch_size
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def keeps_pairs(batch_size: int, world_size: int, limit: int | None) -> bool:
    return batch_size >= 2 * world_size and limit != 1


def largest_microbatch(objective: Objective, runtime: Runtime) -> int:
    """How many images fit on the device at once. It goes by total memory, so a resumed run gets the same answer."""
    blank = objective.example_batch
    buffers = [buffer.clone() for buffer in objective.buffers()]
    try:
        per_image = (_saved_bytes(objective, blank(4), runtime) - _saved_bytes(objective, blank(2), runtime)) / 2
        per_image += _WORKING_COPIES * _largest_output(objective, blank(2), runtime) / 2
    except (RuntimeError, ValueError) as error:
        raise MaekitError(
            f"The model does not run at this --image_size, or on this device: {first_line(error)}"
        ) from None
    for buffer, before in zip(objective.buffers(), buffers, strict=True):  # blank images must not reach batch norms
        buffer.copy_(before)
    fixed = _BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in objective.parameters())
    if runtime.on_gpu:
        room = (torch.cuda.get_device_properties(runtime.device).total_memory - fixed) * _ACTIVATION_SHARE
    else:
        room = min(_CPU_ACTIVATION_BYTES, (_host_memory() / runtime.local_processes - fixed) * _ACTIVATION_SHARE)
    return max(2, int(room / per_image))


def _saved_bytes(objective: nn.Module, batch: Batch, runtime: Runtime) -> int:
    """What a forward pass keeps for the backward pass."""
    storages = {}

    def count(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()  # held, so no address is used twice

    hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0))
    with hooks, runtime.autocast(runtime.training_precision(objective)):
        objective(batch)
    return sum(storage.nbytes() for storage in storages.values())


def _largest_output(objective: nn.Module, batch: Batch, runtime: Runtime) -> int:
    """Frozen and recomputed layers keep nothing, but still need room to work in. So does augmentation."""
    sizes = [batch.images.nbytes]
    hook = register_module_forward_hook(lambda layer, inputs, output: sizes.append(getattr(output, "nbytes", 0)))
    with hook, torch.no_grad(), runtime.autocast(runtime.training_precision(objective)):
        objective(batch)
    return max(sizes)


def _host_memory() -> float:
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdecimal() else math.inf)
