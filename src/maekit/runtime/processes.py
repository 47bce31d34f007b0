"""Finding the other processes that a launcher has started."""

import atexit
import os
import re
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as distributed
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from maekit.common.errors import require
from maekit.common.lifetime import launcher_id
from maekit.runtime.failures import explained_failures

_TASK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_SHARDING = {"ACCELERATE_USE_FSDP": "FSDP", "ACCELERATE_USE_DEEPSPEED": "DeepSpeed"}
_PATIENCE = timedelta(hours=2)  # the others wait while the first process reads or checks all the data


def join_processes(on_gpu: bool) -> PartialState:
    """Not an `Accelerator`, which would fix the precision for all later users of this process."""
    for variable, name in _SHARDING.items():
        require(
            not parse_flag_from_env(variable),
            f"The Accelerate config asks for {name}, but maekit keeps the whole model on each device. "
            "Use --config_file with a file from configs/accelerate.",
        )
    expected = _launched_processes()
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    require(
        expected == 1 or world_size > 1,
        f"{expected} processes were asked for, but this one does not know of the others. "
        "Use `torchrun`, or `accelerate launch --config_file` with a file from configs/accelerate.",
    )
    with explained_failures():
        state = PartialState(cpu=not on_gpu, timeout=_PATIENCE)
    require(
        state.num_processes == world_size,
        f"The {expected} processes did not find each other. Check the launcher's address, port and ranks.",
    )
    return state


def under_launcher() -> bool:
    return "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ


def _launched_processes() -> int:
    counts = [int(os.environ[name]) for name in _TASK_COUNTS if name in os.environ]
    if "ACCELERATE_MIXED_PRECISION" in os.environ:
        with suppress(psutil.NoSuchProcess):
            launch = " ".join(psutil.Process(launcher_id()).cmdline())
            # `accelerate launch --cpu --num_processes 2` starts one process and tells it nothing.
            counts += map(int, re.findall(r"--num[_-](?:processes|machines)[ =](\d+)", launch))
    return max(counts, default=1)


@atexit.register
def _leave_process_group() -> None:
    """NCCL is left alone: after an error on one process, its shutdown would wait for the others."""
    if distributed.is_available() and distributed.is_initialized() and distributed.get_backend() == "gloo":
        distributed.destroy_process_group()
