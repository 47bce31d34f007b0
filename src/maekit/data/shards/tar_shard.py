"""One tar as a shard, whether it is local, compressed or remote."""

import os
import weakref
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from maekit.common.errors import MaekitError, require
from maekit.common.files import atomic, cache_folder, digest
from maekit.data.images.files import check_bytes
from maekit.data.shards.cache import CachedCopy, file_crc, is_compressed
from maekit.data.shards.location import Location
from maekit.data.shards.tar_index import END_OF_TAR, TarIndex, cut_or_damaged, scan_tar
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Contents, Shard

_SCAN_VERSION = 2  # part of the key of cached indexes
_FILES_KEPT_OPEN = 64


@dataclass(frozen=True)
class Packed:
    """What our manifest records about a shard."""

    size: int
    crc: int
    index_crc: int


def index_name(tar_name: str) -> str:
    return f"index/{tar_name.removesuffix('.tar')}.json"


class _OpenFile:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


@lru_cache(_FILES_KEPT_OPEN)
def _kept_open(path: str, _version: object) -> _OpenFile:
    """On a cluster's file system, each opening is a trip to a server."""
    return _OpenFile(os.open(path, os.O_RDONLY))


class TarShard(Shard):
    def __init__(
        self, location: Location, options: SourceOptions, count: int | None = None, packed: Packed | None = None
    ) -> None:
        self.location, self.options, self.packed = location, options, packed
        self.count = -1 if count is None else count  # until a scan has told it
        self.cached = location.remote or is_compressed(location)

    @property
    def counted(self) -> bool:
        return self.count >= 0

    @cached_property
    def status(self) -> tuple[int | None, str]:
        try:
            return self.location.stat()
        except FileNotFoundError:
            raise MaekitError(f"The shard {self.location} is missing. Restore it, or leave it out.") from None

    def check(self, packed_at: int = 0) -> None:
        """Find a missing, cut or changed shard without reading it all, unless it is newer than its manifest."""
        size, version = self.status
        if self.packed and size is not None and size < self.packed.size:
            raise cut_or_damaged(str(self.location))
        if self.packed and size is not None and size > self.packed.size:
            raise self._changed()
        if self.cached:
            return
        if self.packed is None:
            with self._open_file() as file:
                file.seek(max(0, (size or 0) - len(END_OF_TAR)))
                if file.read() != END_OF_TAR:
                    raise cut_or_damaged(str(self.location))
        elif int(version) > packed_at:
            verified = cache_folder("verified") / digest(self.location.address, self.status, self.packed.crc)
            with FileLock(cache_folder("locks") / verified.name):  # one process reads it, and the others wait
                if not verified.exists() and file_crc(Path(self.location.address)) != self.packed.crc:
                    raise self._changed()
                verified.touch()

    def open(self) -> Contents:
        index = self._packed_index() or self.scanned_index()
        require(
            len(index.paths) == self.count,
            f"The shard {self.location} holds {len(index.paths):,} images, but the counts beside it say "
            f"{self.count:,}. Copy it again, or remove the file with the counts.",
        )
        offsets, sizes = np.array(index.offsets), np.array(index.sizes)

        def read(sample: int) -> bytes:
            check_bytes(size := int(sizes[sample]))
            # A copy in the cache is opened for each read, so that it cannot escape eviction.
            file = _OpenFile(self._open_descriptor()) if self.cached else _kept_open(self.location.address, self.status)
            data = os.pread(file.descriptor, size, offsets[sample])
            if len(data) < size:
                raise cut_or_damaged(str(self.location))
            return data

        return Contents(
            index.paths, index.labels, read, index.checksums or None, index.groups if any(index.groups) else None
        )

    def prefetch(self) -> None:
        if self.cached:
            self._copy.prefetch()

    @cached_property
    def _copy(self) -> CachedCopy:
        limit = int(self.options.cache_gb * 1e9)
        if self.packed:
            return CachedCopy(self.location, self.packed.size, str(self.packed.crc), self.packed.crc, limit)
        return CachedCopy(self.location, *self.status, None, limit)

    def _open_descriptor(self) -> int:
        if not self.cached:
            return os.open(self.location.address, os.O_RDONLY)
        while True:
            try:
                return os.open(self._copy.path, os.O_RDONLY)
            except FileNotFoundError:
                self._copy.fetch()

    def _open_file(self) -> BinaryIO:
        return open(self._open_descriptor(), "rb")

    def _packed_index(self) -> TarIndex | None:
        if self.packed is None:
            return None
        data = self.location.parent.child(index_name(self.location.name)).read_if_present()
        return TarIndex.from_bytes(data) if data and zlib.crc32(data) == self.packed.index_crc else None

    def scanned_index(self) -> TarIndex:
        key = digest(_SCAN_VERSION, self.location.address, self.status, self.options.fields)
        stored = cache_folder("indexes") / f"{key}.json"
        with FileLock(cache_folder("locks") / key):  # one process scans, and the others wait for it
            if not stored.exists():
                try:
                    with self._open_file() as file, atomic(stored) as scratch:
                        scratch.write_bytes(scan_tar(file, str(self.location), self.options, self.cached).to_bytes())
                except MaekitError:
                    if self.cached:  # it may have been a bad download
                        self._copy.path.unlink(missing_ok=True)
                    raise
        return TarIndex.from_bytes(stored.read_bytes())

    def _changed(self) -> MaekitError:
        return MaekitError(f"The shard {self.location} has changed since it was packed. Restore it, or pack again.")
