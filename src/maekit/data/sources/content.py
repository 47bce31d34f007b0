"""Knowing images by their bytes. Each result is cached until a file's size or time changes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from filelock import FileLock

from maekit.common.console import Bar
from maekit.common.errors import UnreadableImage
from maekit.common.files import atomic, cache_folder, digest
from maekit.data.images.files import checksum
from maekit.data.sources.source import Contents, Source, a_few_files

_THREADS, _CHUNK = 8, 256
_SAMPLED_SHARDS, _SAMPLED_FILES, _SAMPLED_BYTES = 32, 4096, 2**30


def checksums(source: Source) -> np.ndarray:
    """One for each image, the same for a copy of its file and for what `maekit shard` made of it."""
    return _cached(source, "all", _all_checksums)


def stored_checksums(source: Source) -> np.ndarray:
    """Of the bytes that are decoded, which packing may have made smaller."""
    return _cached(source, "stored", partial(_all_checksums, as_stored=True))


def content_digest(source: Source, labelled: bool) -> str:
    """Changes with any label or image of labelled data, and with any of some thousand images of other data."""
    if source.shuffled:  # our own shards, whose fingerprint holds the checksum of each
        return ""
    return digest(
        _cached(source, "labelled", _with_labels).tolist() if labelled else _cached(source, "sample", _sample).tolist()
    )


def _cached(source: Source, kind: str, compute: Callable[[Source], Sequence[int]]) -> np.ndarray:
    key = digest(kind, source.fingerprint, source.modified)
    file = cache_folder("checksums") / key
    with FileLock(cache_folder("locks") / key):  # one process reads the images, and the others wait for it
        if not file.exists():
            values = np.array(compute(source), dtype=np.uint64)
            with atomic(file) as scratch:
                values.tofile(scratch)
    return np.fromfile(file, np.uint64)


def _all_checksums(source: Source, as_stored: bool = False) -> list[int]:
    found = []
    with Bar("checksums", source.count) as bar:
        for shard in source.shards:
            contents = replace(shard.open(), checksums=None) if as_stored else shard.open()
            found += _read_checksums(contents, range(shard.count), bar)
    return found


def _with_labels(source: Source) -> list[int]:
    return [checksum(checksums(source).tobytes()), checksum(repr(list(source.labels())).encode())]


def _sample(source: Source) -> list[int]:
    """Of remote shards only the first is read, to spare downloads."""
    shards = source.shards[:1] if source.shards[0].cache_share else source.shards
    shards = shards[:: -(-len(shards) // _SAMPLED_SHARDS)]
    file_size = max(map(len, a_few_files(shards[0], 4)), default=0)
    per_shard = max(8, min(_SAMPLED_FILES, _SAMPLED_BYTES // (1 + file_size)) // len(shards))
    indices = [range(0, shard.count, -(-shard.count // per_shard)) for shard in shards]
    found = []
    with Bar("checksums", sum(map(len, indices))) as bar:
        for shard, chosen in zip(shards, indices, strict=True):
            contents = shard.open()
            found += [*_read_checksums(contents, chosen, bar), checksum(repr(list(contents.labels)).encode())]
    return found


def _read_checksums(contents: Contents, indices: range, bar: Bar) -> list[int]:
    if contents.checksums:
        bar.advance(len(indices))
        return [contents.checksums[index] for index in indices]
    found = []
    with ThreadPoolExecutor(_THREADS) as pool:
        chunks = (indices[start : start + _CHUNK] for start in range(0, len(indices), _CHUNK))
        for chunk in pool.map(lambda chunk: list(map(partial(_checksum_of, contents), chunk)), chunks):
            found += chunk
            bar.advance(len(chunk))
    return found


def _checksum_of(contents: Contents, index: int) -> int:
    try:
        return checksum(contents.read(index))
    except UnreadableImage:
        return checksum(ascii(contents.paths[index]).encode())
