"""This process's device, precision and share of the cores."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from accelerate.utils import broadcast_object_list, gather_object
from joblib import cpu_count
from torch import nn

from maekit.common.errors import MaekitError, require
from maekit.runtime.config import DeviceConfig
from maekit.runtime.host import keeping_freed_memory, torch_settings
from maekit.runtime.processes import join_processes, under_launcher

T = TypeVar("T")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_CORES_PER_CPU_WORKER = 8
_MAX_WORKERS = 16
_DEVICE_FILES = Path("/dev")


class Runtime:
    """Where a command runs. Inside `with`, the process is also tuned for it."""

    def __init__(self, config: DeviceConfig, alone: bool = False) -> None:
        """A runtime that is `alone` ignores any launcher, and leaves no trace in the process."""
        cpu_asked = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        self.on_gpu = torch.cuda.is_available() and not cpu_asked
        self.local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.device = torch.device("cuda" if self.on_gpu else "cpu")
        self.rank, self.world_size = 0, 1
        if not alone:
            if not cpu_asked:
                _require_usable_gpus(self.local_processes)
            processes = join_processes(self.on_gpu)
            self.device = processes.device if self.on_gpu else self.device
            self.rank, self.world_size = processes.process_index, processes.num_processes
        self.precision = _precision(config.precision, self.on_gpu)
        self.precision_is_auto = config.precision == "auto"

        cores = self._cores()
        default_workers = max(1, cores - 1) if self.on_gpu else cores // _CORES_PER_CPU_WORKER
        self.workers = min(_MAX_WORKERS, default_workers) if config.workers is None else config.workers
        self.threads = config.threads or max(1, cores - self.workers)
        self.exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self.exit_stack.enter_context(torch_settings(self.device, self.threads))
        if not self.on_gpu:
            self.exit_stack.enter_context(keeping_freed_memory())
        return self

    def __exit__(self, *_: object) -> None:
        self.exit_stack.close()

    def autocast(self, precision: str | None = None) -> AbstractContextManager[Any]:
        precision = precision or self.precision
        return nullcontext() if precision == "fp32" else torch.autocast(self.device.type, _DTYPES[precision])

    def training_precision(self, model: nn.Module) -> str:
        """On a CPU, depthwise convolutions learn about half as fast in bf16."""
        has_depthwise = any(
            isinstance(each, nn.Conv2d) and each.groups == each.in_channels > 1 for each in model.modules()
        )
        return "fp32" if has_depthwise and self.precision_is_auto and not self.on_gpu else self.precision

    def choose_kernels(self, model: nn.Module, *, training: bool) -> None:
        """On a CPU, the fused attention's backward pass is slower than plain matrix products."""
        attention: list[Any] = [module for module in model.modules() if hasattr(module, "fused_attn")]
        if not self.on_gpu:
            for module in attention:
                module.fused_attn = not training
        if not attention:  # convolutions are quicker channels-last
            model.to(memory_format=torch.channels_last)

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
        kind = torch.cuda.get_device_name(self.device) if self.on_gpu else f"CPU, {self.threads} thread(s)"
        return f"{self.world_size} x {kind}, {self.workers} loader worker(s) each"

    def _cores(self) -> int:
        asked = os.environ.get("OMP_NUM_THREADS", "")
        if asked.isdecimal() and not self.on_gpu and not under_launcher():  # launchers set it to 1 unasked
            return max(1, int(asked))
        return max(1, cpu_count() // self.local_processes)


def single_process(config: DeviceConfig, command: str) -> Runtime:
    runtime = Runtime(config)
    require(runtime.world_size == 1, f"`maekit {command}` runs as one process. Start it without a launcher.")
    return runtime


def _require_usable_gpus(local_processes: int) -> None:
    if torch.cuda.is_available():
        count = torch.cuda.device_count()
        require(
            local_processes <= count,
            f"This machine has {count} GPU(s) for {local_processes} processes. Lower --num_processes.",
        )
        return
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    require(
        hidden or not any(map(_can_open, _DEVICE_FILES.glob("nvidia[0-9]*"))),
        f"This machine has an NVIDIA GPU that torch cannot use. This torch is built for {built_for}: install one that "
        'suits the driver, which `nvidia-smi` names. To use the CPU, set CUDA_VISIBLE_DEVICES="".',
    )


def _can_open(device_file: Path) -> bool:
    """A scheduler leaves the GPUs of other jobs in sight, but closed."""
    with suppress(OSError), device_file.open("rb"):
        return True
    return False


def _precision(asked: str, on_gpu: bool) -> str:
    if asked == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in _DTYPES:
        asked = os.environ["ACCELERATE_MIXED_PRECISION"]
    if asked != "auto":
        return asked
    if on_gpu:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
