"""Local copies of remote and compressed shards, within a size limit that all processes on a machine share."""

import gzip
import os
import shutil
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from maekit.common.errors import MaekitError
from maekit.common.files import cache_folder, digest
from maekit.data.shards.location import Incomplete, Location

_fetching: set[Path] = set()


def file_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc


def is_compressed(location: Location) -> bool:
    return location.name.lower().endswith("gz")


@dataclass(frozen=True)
class CachedCopy:
    location: Location
    size: int | None
    version: str
    crc: int | None
    limit: int  # bytes, for the whole cache

    @cached_property
    def path(self) -> Path:
        return cache_folder("shards") / f"{digest(self.location.address, self.size, self.version)}.tar"

    def fetch(self) -> Path:
        """The whole plain tar. Another process may evict it, so be ready to ask again."""
        path = self.path
        with FileLock(cache_folder("locks") / path.stem):
            if not path.exists():
                self._copy(path)
        return path

    def prefetch(self) -> None:
        path = self.path
        try:
            os.utime(path)  # the least recently used go first
        except FileNotFoundError:
            if path not in _fetching:
                _fetching.add(path)
                threading.Thread(target=self._fetch_quietly, args=[path], daemon=True).start()

    def _fetch_quietly(self, path: Path) -> None:
        with suppress(MaekitError, OSError):  # the reader that needs the shard meets the same error, and reports it
            self.fetch()
        _fetching.discard(path)

    def _copy(self, path: Path) -> None:
        # The name reserves the room, so that downloads under way count against the limit.
        download, plain = path.with_suffix(f".{self.size or 0}.part"), path.with_suffix(".0.plain")
        try:
            download.touch()
            self._make_room(download)
            source = Path(self.location.address)
            if self.location.remote:
                self.location.attempt(lambda files, address: self._download(files, address, download))
                source = download
            if is_compressed(self.location):
                self._decompress(source, plain)
                source = plain
            source.replace(path)
        finally:
            download.unlink(missing_ok=True)
            plain.unlink(missing_ok=True)
        self._make_room(path)

    def _download(self, files: Any, address: str, target: Path) -> None:
        files.get_file(address, str(target))
        if self.size is not None and (size := target.stat().st_size) != self.size:
            raise Incomplete(f"got {size:,} of its {self.size:,} bytes")
        if self.crc is not None and file_crc(target) != self.crc:
            raise Incomplete("its checksum differs from the manifest's")

    def _decompress(self, source: Path, target: Path) -> None:
        try:
            with gzip.open(source) as compressed, target.open("wb") as plain:
                shutil.copyfileobj(compressed, plain)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise MaekitError(f"The shard {self.location} is cut short or damaged. Copy it again.") from None

    def _make_room(self, keep: Path) -> None:
        with FileLock(cache_folder("locks") / "eviction"):
            entries = []
            for file in keep.parent.iterdir():
                with suppress(FileNotFoundError):
                    status, reserved = file.stat(), int(file.suffixes[0][1:]) if file.suffix == ".part" else 0
                    entries.append((status.st_mtime_ns, max(status.st_size, reserved), file))
            excess = sum(size for _, size, _ in entries) - self.limit
            for _, size, file in sorted(entries):
                if excess > 0 and file != keep and (file.suffix == ".tar" or _is_abandoned(file)):
                    file.unlink(missing_ok=True)
                    excess -= size


def _is_abandoned(partial: Path) -> bool:
    """Whether the process that was writing this file has gone."""
    with suppress(TimeoutError), FileLock(cache_folder("locks") / partial.name.partition(".")[0], timeout=0):
        return True
    return False
