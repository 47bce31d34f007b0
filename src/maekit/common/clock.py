"""How long the running command has taken, as --minutes counts it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

_IMPORTED = monotonic()  # before torch, which takes seconds
_started: ContextVar[float] = ContextVar("started")


@contextmanager
def command_clock(since_import: bool = False) -> Iterator[None]:
    """A command that another one calls has a clock of its own."""
    token = _started.set(_IMPORTED if since_import else monotonic())
    try:
        yield
    finally:
        _started.reset(token)


@contextmanager
def clock_stopped() -> Iterator[None]:
    """For downloads, whose time says nothing about how long to train."""
    stopped = monotonic()
    yield
    if (started := _started.get(None)) is not None:
        _started.set(started + monotonic() - stopped)


def seconds_left(minutes: float) -> float:
    return 60 * minutes - (monotonic() - _started.get(monotonic()))
