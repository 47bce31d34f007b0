"""Finding the other processes that a launcher has started."""

import atexit
import os
import re

import psutil
import torch.distributed as distributed
from accelerate import PartialState

from maekit.common.errors import require

_TASK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def join_processes(on_gpu: bool) -> PartialState:
    """Not an `Accelerator`, which would fix the precision for all later users of this process."""
    expected = _launched_processes()
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    require(
        expected == 1 or world_size > 1,
        f"{expected} processes were asked for, but this one does not know of the others. "
        "Use `torchrun`, or `accelerate launch --config_file` with a file from configs/accelerate.",
    )
    state = PartialState(cpu=not on_gpu)
    require(
        state.num_processes == world_size,
        f"The {expected} processes did not find each other. Check the launcher's address, port and ranks.",
    )
    return state


def under_launcher() -> bool:
    return "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ


def _launched_processes() -> int:
    counts = [int(os.environ[name]) for name in _TASK_COUNTS if name in os.environ]
    if "ACCELERATE_MIXED_PRECISION" in os.environ and (launcher := psutil.Process().parent()):
        # `accelerate launch --cpu --num_processes 2` starts one process and tells it nothing.
        counts += map(int, re.findall(r"--num[_-](?:processes|machines)[ =](\d+)", " ".join(launcher.cmdline())))
    return max(counts, default=1)


@atexit.register
def _leave_process_group() -> None:
    """NCCL is left alone: after an error on one process, its shutdown would wait for the others."""
    if distributed.is_available() and distributed.is_initialized() and distributed.get_backend() == "gloo":
        distributed.destroy_process_group()
