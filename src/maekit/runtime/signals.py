"""Reasons to save or stop that arise on one process and that all must act on at the same step."""

import itertools
import os
import signal
import threading
import time
from typing import Any, Self

import torch.distributed as distributed

from maekit.common.errors import MaekitError, Stopped
from maekit.common.lifetime import stop_signals
from maekit.runtime.devices import Runtime
from maekit.runtime.processes import under_launcher

_runs = itertools.count()  # one process may train several times


class SaveSignals:
    """Catches the stop signals and keeps the checkpoint timer, for all processes together."""

    def __init__(self, runtime: Runtime, save_seconds: float) -> None:
        self._signal = 0
        self._save_seconds = save_seconds
        self._last_save = time.monotonic()
        self._launcher = os.getppid() if under_launcher() else None
        self._ballot = _Ballot(runtime) if runtime.world_size > 1 else None
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._receive) for number in stop_signals()}
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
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
        return self._ballot.exchange(self._signal, due) if self._ballot else (self._signal, due)

    def _receive(self, number: int, _: object) -> None:
        self._signal = self._signal or number


class _Ballot:
    """Votes go through the store that the processes met at. It never waits for a GPU, and needs no new connection."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        world: Any = distributed.group.WORLD
        self._store: Any = distributed.PrefixStore(f"votes-{next(_runs)}", world.get_group_store())
        self._round = 0

    def exchange(self, stop_signal: int, save: bool) -> tuple[int, bool]:
        """Vote, and return the outcome of the round before, which has long arrived."""
        store, first = self._store, self._runtime.rank == 0
        self._round += 1
        store.append(f"votes/{self._round}", f"{stop_signal} {int(save and first)} ")
        if store.add(f"count/{self._round}", 1) == self._runtime.world_size:
            store.set(f"closed/{self._round}", "")
        if self._round == 1:
            return 0, False
        store.wait([f"closed/{self._round - 1}"])
        votes = list(map(int, store.get(f"votes/{self._round - 1}").split()))
        if first:  # all have voted in the round before, so all have read this one
            for kind in ("votes", "count", "closed"):
                store.delete_key(f"{kind}/{self._round - 3}")
        return max(votes[::2]), any(votes[1::2])
