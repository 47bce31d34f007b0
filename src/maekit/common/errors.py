"""The errors that are shown without a traceback."""

import signal
from collections.abc import Iterable

# Each makes a run save, and raise `Stopped`.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class MaekitError(Exception):
    """Something the user can mend. The message is one line: the cause and the way out."""

    exit_code = 1


class Stopped(MaekitError):
    """A signal ended the run, after it had saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class DamagedFile(MaekitError):
    """A file of weights cannot be trusted."""


class UnreadableImage(MaekitError):
    """One image cannot be used. The message is the reason, and whoever catches it knows the file."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise MaekitError(message)


def require_positive(settings: object, *names: str) -> None:
    """Unset ones pass."""
    for name in names:
        require((value := getattr(settings, name)) is None or value > 0, f"--{name} must be positive.")


def abridged(names: Iterable[object], limit: int = 5) -> str:
    """Name the first few of many, for a message."""
    listed = list(names)
    shown = ", ".join(map(repr, listed[:limit]))
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit:,} more"


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_known_version(what: str, found: int, supported: int) -> None:
    require(
        found <= supported,
        f"{what} has format version {found}, but this maekit reads up to {supported}. Upgrade maekit to open it.",
    )
