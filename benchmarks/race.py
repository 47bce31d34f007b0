"""Timing contenders in alternation. Each has a process of its own, so they share no settings and no memory."""

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from maekit.common.console import say, show_table
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import Runtime

Round = Callable[[], int]  # does some work, and returns how many images that was
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
_until_exit = ExitStack()
_rounds: dict[str, Round] = {}


def race(title: str, contenders: Mapping[str, Callable[[], Round]], rounds: int) -> None:
    """Print each contender's median speed, and how many times as fast the first one is."""
    with ExitStack() as stack:
        pools = {name: stack.enter_context(own_process()) for name in contenders}
        for name, prepare in contenders.items():
            say(f"{title}: warming up {name}")
            pools[name].submit(_warm_up, name, prepare).result()
        speeds = [[pool.submit(_timed_round, name).result() for name, pool in pools.items()] for _ in range(rounds)]
        memory = [pool.submit(peak_memory).result() for pool in pools.values()]
    medians = [statistics.median(column) for column in zip(*speeds, strict=True)]
    rows = zip(contenders, medians, memory, strict=True)
    show_table(
        [title, "images/s", "first / this", "peak MB"],
        [(name, f"{speed:,.1f}", f"{medians[0] / speed:.2f}x", f"{peak:,.0f}") for name, speed, peak in rows],
    )


@contextmanager
def own_process() -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield pool


def lasting_runtime(**settings: Any) -> Runtime:
    """maekit's settings, for the rest of a contender's process."""
    return _until_exit.enter_context(Runtime(DeviceConfig(**settings)))


def peak_memory() -> float:
    """In MB: the GPU's where there is one, and otherwise the process's (Linux)."""
    if ON_GPU:
        return torch.cuda.max_memory_allocated() / 1e6
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def compile_layers(model: torch.nn.Module) -> None:
    """For a peer: the same block-by-block compilation that maekit uses."""
    torch._dynamo.config.recompile_limit = 128
    for module in model.modules():
        if type(module).__name__ in ("ViTMAELayer", "SwinLayer", "Block"):
            module.compile(dynamic=False)


def _warm_up(name: str, prepare: Callable[[], Round]) -> None:
    _rounds[name] = prepare()
    _rounds[name]()


def _timed_round(name: str) -> float:
    started = time.perf_counter()
    images = _rounds[name]()
    if ON_GPU:
        torch.cuda.synchronize()
    return images / (time.perf_counter() - started)


def command_seconds(*arguments: object, env: Mapping[str, str] | None = None) -> float:
    """The time of a whole Python process."""
    os.sync()
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, env=env)
    return time.perf_counter() - started
