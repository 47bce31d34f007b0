"""Writing a source as standard, shuffled, reproducible WebDataset tars."""

import json
import math
import tarfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from maekit.common.errors import UnreadableImage
from maekit.common.files import atomic
from maekit.common.lru import LruCache
from maekit.data.images.files import checksum
from maekit.data.shards.encoding import Encoding
from maekit.data.shards.manifest import ListedShard
from maekit.data.shards.tar_index import END_OF_TAR, Sample, TarIndex
from maekit.data.shards.tar_shard import Packed, index_name
from maekit.data.sources.source import Labels, Source

_SHARD_BYTES = 200 * 2**20
_MAX_PER_SHARD = 10_000
_SIZE_SAMPLES = 64
_OPEN_SHARDS = 32


@dataclass(frozen=True)
class Written:
    shard: ListedShard
    labels: list[Labels]
    unreadable: dict[str, str]


class Packer:
    """Writes the shards of one split. Each is a job of its own, so any number of processes give the same bytes."""

    def __init__(
        self,
        source: Source,
        split: str,
        out: Path,
        class_ids: Mapping[str, int],
        seed: int,
        encoding: Encoding,
        per_shard: int | None,
    ) -> None:
        self.source, self.split, self.out, self.class_ids, self._encoded = source, split, out, class_ids, encoding
        self._contents = LruCache(source.open_shard, _OPEN_SHARDS)
        self.order = self._shuffled(np.random.default_rng(seed))
        self.shard_count = math.ceil(source.count / (per_shard or self._fitting_count()))

    def __call__(self, number: int) -> Written:
        name, index, unreadable = f"{self.split}-{number:06}.tar", TarIndex(), {}
        first, last = (self.source.count * n // self.shard_count for n in (number, number + 1))
        with atomic(self.out / name) as scratch, scratch.open("wb", buffering=2**20) as file:
            tar = TarWriter(file)
            for key, (shard, sample) in enumerate(self.source.locate(self.order[first:last]), first):
                contents = self._contents[shard]
                path, labels = contents.paths[sample], contents.labels[sample]
                try:
                    original = contents.read(sample)
                    ending, data = self._encoded(original)
                except UnreadableImage as error:
                    unreadable[path] = str(error)
                    continue
                known = contents.checksums[sample] if contents.checksums else checksum(original)
                described = Sample(path, labels, known, contents.groups[sample] if contents.groups else "")
                index.add(tar.add(f"{key:09}.{ending}", data), len(data), described)
                if len(labels) == 1:
                    tar.add(f"{key:09}.cls", b"%d" % self.class_ids[labels[0]])
                tar.add(f"{key:09}.json", json.dumps(described._asdict()).encode())
            tar.finish()
        stored = index.to_bytes()
        with atomic(self.out / index_name(name)) as scratch:
            scratch.write_bytes(stored)
        listed = ListedShard(name, len(index.paths), Packed(tar.size, tar.crc, zlib.crc32(stored)))
        return Written(listed, index.labels, unreadable)

    def _shuffled(self, generator: np.random.Generator) -> np.ndarray:
        """All of a folder at once. Other shards a few dozen at a time, so that their indexes fit in memory."""
        shards = generator.permutation(len(self.source.shards))
        windows = (shards[start : start + _OPEN_SHARDS] for start in range(0, len(shards), _OPEN_SHARDS))
        spans = (
            [np.arange(self.source.starts[shard], self.source.starts[shard + 1]) for shard in window]
            for window in windows
        )
        return np.concatenate([generator.permutation(np.concatenate(span)) for span in spans])

    def _fitting_count(self) -> int:
        """Images per shard, from the size of a few. Small sets still get several shards, to pack in parallel."""
        sizes = [1]
        for shard, sample in self.source.locate(self.order[: min(_SIZE_SAMPLES, 1 + self.source.count // 50)]):
            try:
                sizes.append(len(self._encoded(self._contents[shard].read(sample))[1]))
            except UnreadableImage:
                continue
        return int(max(1, min(_MAX_PER_SHARD, _SHARD_BYTES / np.mean(sizes), max(1000, self.source.count / 16))))


class TarWriter:
    """Plain USTAR members with no owner or time. It fills in one header template, as tarfile is five times slower."""

    _TEMPLATE = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
    _MODE_AND_OWNER, _TIME, _REST = _TEMPLATE[100:124], _TEMPLATE[136:148], _TEMPLATE[156:]
    _FIXED_SUM = sum(_MODE_AND_OWNER + _TIME + b" " * 8 + _REST)

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size, self.crc = file, 0, 0

    def add(self, name: str, data: bytes) -> int:
        """Returns where the data starts."""
        encoded, size, offset = name.encode(), b"%011o\0" % len(data), self.size + tarfile.BLOCKSIZE
        checksum = b"%06o\0 " % (self._FIXED_SUM + sum(encoded) + sum(size))
        header = (encoded.ljust(100, b"\0"), self._MODE_AND_OWNER, size, self._TIME, checksum, self._REST)
        self._write(b"".join([*header, data, bytes(-len(data) % tarfile.BLOCKSIZE)]))
        return offset

    def finish(self) -> None:
        self._write(END_OF_TAR)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self.size, self.crc = self.size + len(data), zlib.crc32(data, self.crc)
