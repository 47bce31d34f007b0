"""Reasons to save or stop that arise on one process and that all must act on at the same step."""

import os
import signal
import threading
import time
from typing import Any, Self

import torch
import torch.distributed as distributed

from maekit.common.errors import STOP_SIGNALS, MaekitError, Stopped
from maekit.runtime.devices import Runtime
from maekit.runtime.processes import under_launcher


class SaveSignals:
    """Catches the stop signals and keeps the checkpoint timer, for all processes together."""

    def __init__(self, runtime: Runtime, save_seconds: float) -> None:
        self._signal = 0
        self._save_seconds = save_seconds
        self._last_save = time.monotonic()
        self._launcher = os.getppid() if under_launcher() else None
        # A group on the hosts, so that agreeing never waits for a GPU.
        self._group: Any = distributed.new_group(backend="gloo") if runtime.world_size > 1 else None
        self._vote: tuple[Any, torch.Tensor] | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._receive) for number in STOP_SIGNALS}
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._vote and error is None:
            self._vote[0].wait()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._signal and isinstance(error, Exception) and not isinstance(error, MaekitError):
            # The signal has also ended something that the step needed, such as the compiler.
            cause = signal.Signals(self._signal).name
            raise Stopped(f"Stopped by {cause} inside a step. The same command resumes.", self._signal) from None

    def poll(self) -> tuple[int, bool]:
        """The signal to stop for, or 0, and whether a checkpoint is due. Every process calls it once per step."""
        if self._launcher is not None and os.getppid() != self._launcher:  # a killed launcher leaves its ranks running
            self._signal = signal.SIGTERM
        due = time.monotonic() - self._last_save > self._save_seconds
        if due:
            self._last_save = time.monotonic()
        if self._group is None:
            return self._signal, due
        # Each vote is read one step later, by when it has long arrived.
        previous = self._vote
        flags = torch.tensor([self._signal, due and distributed.get_rank() == 0])
        self._vote = distributed.all_reduce(flags, distributed.ReduceOp.MAX, self._group, async_op=True), flags
        if previous is None:
            return 0, False
        previous[0].wait()
        return int(previous[1][0]), bool(previous[1][1])

    def _receive(self, number: int, _: object) -> None:
        self._signal = self._signal or number
