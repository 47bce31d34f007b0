"""Failures of torch that the user can do something about, as one line each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from maekit.common.errors import MaekitError


@contextmanager
def explained_failures(memory_advice: str = "") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in text:
            raise MaekitError(f"Out of memory. {memory_advice}") from None
        if isinstance(error, torch.distributed.DistError) or "gloo" in text.lower():
            raise MaekitError(_distributed_failure(text)) from None
        if "DataLoader worker" in text or "shared memory" in text:
            raise MaekitError("A loader worker died, most likely out of memory. Lower --workers.") from None
        raise


def _distributed_failure(text: str) -> str:
    """NCCL gives its reason in the last lines, so all are kept."""
    cause = " ".join(text.partition("Exception raised from")[0].split())
    if re.search("closed by (remote )?peer|reset by peer|broken pipe|remote process exited", cause, re.IGNORECASE):
        return f"Another process of this run has stopped. The same command resumes the run. The cause here: {cause}"
    return f"The processes of this run could not work together: {cause}"
