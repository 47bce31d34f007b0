"""The worker processes that build batches."""

import atexit
import pickle
import signal
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from maekit.common.console import say
from maekit.common.errors import STOP_SIGNALS, MaekitError
from maekit.data.batch import Batch, Batches

_BYTES_IN_FLIGHT = 1_500_000_000  # for each device; they lie in shared or pinned memory
_running: WeakSet[Batches] = WeakSet()


class _Built(Dataset[Any]):
    """Returns errors rather than raising them, as a DataLoader would bury them in a traceback."""

    def __init__(self, build: Callable[[Any], Batch]) -> None:
        self.build = build

    def __getitem__(self, key: Any) -> Batch | bytes | Exception:
        try:
            batch = self.build(key)
        except (MaekitError, OSError) as error:
            return error
        try:  # here, as the queue's own thread would drop the batch if this failed
            return batch.share_memory() if get_worker_info() else batch
        except RuntimeError:
            return pickle.dumps(batch)


def build_in_workers(
    build: Callable[[Any], Batch], keys: Iterable[Any], batch_bytes: int, workers: int, pin: bool
) -> Batches:
    in_flight = max(2, _BYTES_IN_FLIGHT // max(1, batch_bytes))
    batches = _batches(build, keys, min(workers, in_flight), 2 if 2 * workers <= in_flight else 1, pin)
    _running.add(batches)
    return batches


@atexit.register
def _stop_workers() -> None:
    """They ignore the signal that multiprocessing ends them with, and it would wait for them for ever."""
    for batches in list(_running):
        batches.close()


def _batches(build: Callable[[Any], Batch], keys: Iterable[Any], workers: int, ahead: int, pin: bool) -> Batches:
    # Its own generator, so that starting a loader does not move the global one.
    loader = DataLoader(
        _Built(build),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        prefetch_factor=ahead if workers else None,
        pin_memory=pin,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),
    )
    said = False
    for batch in loader:
        if isinstance(batch, bytes):
            if not said:
                say("Shared memory is full, so batches come by a slower way. In Docker, add --shm-size 8g or more.")
            said = True
            batch = pickle.loads(batch)
        if isinstance(batch, Exception):
            raise batch
        yield batch


def _ignore_stop_signals(_: int) -> None:
    """Workers must outlive the signal that makes the main process save and stop."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
