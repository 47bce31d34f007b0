"""Failures of torch that the user can do something about, as one line each."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from maekit.common.errors import MaekitError


@contextmanager
def explained_failures(memory_advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in text:
            raise MaekitError(f"Out of memory. {memory_advice}") from None
        if isinstance(error, torch.distributed.DistError) or "gloo" in text.lower():
            raise MaekitError("Another process of this run has stopped. The same command resumes the run.") from None
        if "DataLoader worker" in text or "shared memory" in text:
            raise MaekitError("A loader worker died, most likely out of memory or /dev/shm. Lower --workers.") from None
        raise
