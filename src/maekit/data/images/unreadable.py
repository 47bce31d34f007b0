"""Keeping count of images that cannot be read."""

from collections.abc import Mapping

from maekit.common.console import say
from maekit.common.errors import abridged, require

_NAMED_IN_FULL = 20


class Unreadable:
    """Names bad files as they are met, and stops the job when they are too many."""

    def __init__(self, total: int, max_share: float | None = 1.0) -> None:
        """Without a `max_share`: 1% of the images, or in a small set ten files but no more than a quarter."""
        self.total = total
        self.allowed = max(0.01 * total, min(10, total / 4)) if max_share is None else max_share * total
        self.files: dict[str, str] = {}

    def add(self, found: Mapping[str, str], *, quietly: bool = False) -> None:
        for path, reason in found.items():
            if path not in self.files and len(self.files) < _NAMED_IN_FULL and not quietly:
                say(f"Cannot read {path}: {reason}.")
            self.files[path] = reason
        require(
            len(self.files) <= self.allowed,
            f"{len(self.files):,} of {self.total:,} images cannot be read: {abridged(self.files)}. "
            "Mend or remove them, or raise --max_unreadable.",
        )
        require(len(self.files) < self.total, f"No image can be read: {abridged(self.files.items(), 1)}.")

    def summarise(self) -> None:
        if self.files:
            say(f"{len(self.files):,} of {self.total:,} images could not be read and were left out.")
