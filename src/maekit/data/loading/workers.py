"""The worker processes that build batches."""

import atexit
import signal
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, Dataset

from maekit.common.errors import STOP_SIGNALS, MaekitError
from maekit.data.batch import Batch, Batches

_running: WeakSet[Batches] = WeakSet()


class _Built(Dataset[Any]):
    """Returns errors rather than raising them, as a DataLoader would bury them in a traceback."""

    def __init__(self, build: Callable[[Any], Batch]) -> None:
        self.build = build

    def __getitem__(self, key: Any) -> Batch | Exception:
        try:
            return self.build(key)
        except (MaekitError, OSError) as error:
            return error


def build_in_workers(build: Callable[[Any], Batch], keys: Iterable[Any], workers: int, pin: bool) -> Batches:
    batches = _batches(build, keys, workers, pin)
    _running.add(batches)
    return batches


@atexit.register
def _stop_workers() -> None:
    """They ignore the signal that multiprocessing ends them with, and it would wait for them for ever."""
    for batches in list(_running):
        batches.close()


def _batches(build: Callable[[Any], Batch], keys: Iterable[Any], workers: int, pin: bool) -> Batches:
    # Its own generator, so that starting a loader does not move the global one.
    loader = DataLoader(
        _Built(build),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),
    )
    for batch in loader:
        if isinstance(batch, Exception):
            raise batch
        yield batch


def _ignore_stop_signals(_: int) -> None:
    """Workers must outlive the signal that makes the main process save and stop."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
