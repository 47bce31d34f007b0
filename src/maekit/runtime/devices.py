"""The processes and devices of a job, and the quickest safe settings for them."""

import atexit
import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil
import torch
import torch.distributed as distributed
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.tracking import filter_trackers
from accelerate.utils import broadcast_object_list, gather_object
from joblib import cpu_count
from torch import nn

from maekit.common.errors import MaekitError, require, require_positive

T = TypeVar("T")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_TASK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_CORES_PER_CPU_WORKER = 8
_MOST_WORKERS = 16
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` is bf16 where the hardware has it, fp16 on older GPUs and fp32 on other CPUs."""
    workers: int | None = None
    """Loader processes for each device. By default, what the cores allow."""
    threads: int | None = None
    """Compute threads for each process. By default, its share of the cores."""

    def __post_init__(self) -> None:
        require(self.workers is None or self.workers >= 0, "--workers cannot be negative.")
        require_positive(self, "threads")


@dataclass(frozen=True)
class Runtime:
    accelerator: Accelerator
    device: torch.device
    rank: int
    world_size: int
    local_processes: int
    precision: str
    workers: int

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype) if self.precision != "fp32" else nullcontext()

    def tune(self, model: nn.Module, *, training: bool) -> None:
        """Choose kernels. On a CPU the fused attention's backward pass is slower than plain matrix products."""
        attention: list[Any] = [module for module in model.modules() if hasattr(module, "fused_attn")]
        for module in attention:
            module.fused_attn = self.on_gpu or not training
        if not attention:  # convolutions are quicker channels-last
            model.to(memory_format=torch.channels_last)

    @contextmanager
    def tracking(self, tracker: str | None, folder: Path, settings: dict[str, Any]) -> Iterator[None]:
        """While this lasts, `accelerator.log` reaches the tracker."""
        if tracker:
            self.accelerator.project_configuration.set_directories(str(folder / tracker))
            self.accelerator.log_with = filter_trackers([tracker], str(folder / tracker))
            self.accelerator.init_trackers("maekit", {name: str(value) for name, value in settings.items()})
        try:
            yield
        finally:
            for each in self.accelerator.trackers:  # not `end_training`, which also disbands the processes
                each.finish()

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        return gather_object([value])

    def on_first(self, action: Callable[[], T]) -> T:
        """Run on the first process, and give its result or its error to all."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (MaekitError, OSError) as error:
                outcome[1] = error
        result, failure = broadcast_object_list(outcome)
        if failure:
            raise failure
        return result

    def describe(self) -> str:
        kind = torch.cuda.get_device_name(self.device) if self.on_gpu else f"CPU, {torch.get_num_threads()} thread(s)"
        return f"{self.world_size} x {kind}, {self.workers} loader worker(s) each"


def start_runtime(config: DeviceConfig) -> Runtime:
    on_gpu = torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true")
    expected = _launched_processes()
    require(
        expected == 1 or int(os.environ.get("WORLD_SIZE", 1)) > 1,
        f"{expected} processes were asked for, but this one does not know of the others. "
        "Use `torchrun`, or `accelerate launch --config_file` with a file from configs/accelerate.",
    )
    precision = _precision(config.precision, on_gpu)
    # DDP reorders its buckets after the first step unless it looks for unused parameters. With three processes or
    # more that changes the order of the sums, and a resumed run would differ in its last bits.
    ddp = DistributedDataParallelKwargs(
        broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=not on_gpu and expected > 2
    )
    # Accelerate fixes its precision once per process, so it is applied here instead: a notebook can then change it.
    accelerator = Accelerator(cpu=not on_gpu, mixed_precision="no", dynamo_backend="no", kwargs_handlers=[ddp])
    require(
        accelerator.num_processes == int(os.environ.get("WORLD_SIZE", 1)),
        f"The {expected} processes did not find each other. Check the launcher's address, port and ranks.",
    )

    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = max(1, cpu_count() // local_processes)
    if not under_launcher() and os.environ.get("OMP_NUM_THREADS", "").isdecimal():  # launchers set it to 1 unasked
        cores = max(1, int(os.environ["OMP_NUM_THREADS"])) if not on_gpu else cores
    workers = config.workers
    if workers is None:
        workers = min(_MOST_WORKERS, max(1, cores - 1) if on_gpu else cores // _CORES_PER_CPU_WORKER)
    torch.set_num_threads(config.threads or max(1, cores - workers))
    if on_gpu:
        torch.backends.cudnn.benchmark = True
    else:
        keep_freed_memory()
    device = accelerator.device if on_gpu else torch.device("cpu")
    return Runtime(
        accelerator, device, accelerator.process_index, accelerator.num_processes, local_processes, precision, workers
    )


@atexit.register
def _disband() -> None:
    """NCCL is left alone: after an error on one process, its shutdown would wait for the others."""
    if distributed.is_available() and distributed.is_initialized() and distributed.get_backend() == "gloo":
        distributed.destroy_process_group()


def under_launcher() -> bool:
    return "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ


def _launched_processes() -> int:
    counts = [int(os.environ[name]) for name in _TASK_COUNTS if name in os.environ]
    if "ACCELERATE_MIXED_PRECISION" in os.environ and (launcher := psutil.Process().parent()):
        # `accelerate launch --cpu --num_processes 2` starts one process and tells it nothing.
        counts += map(int, re.findall(r"--num[_-](?:processes|machines)[ =](\d+)", " ".join(launcher.cmdline())))
    return max(counts, default=1)


def _precision(asked: str, on_gpu: bool) -> str:
    if asked == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in _DTYPES:
        asked = os.environ["ACCELERATE_MIXED_PRECISION"]
    if asked != "auto":
        return asked
    if on_gpu:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next step pays page faults for it again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
