"""The one shape that all data takes: shards of known length whose samples can be read in any order."""

import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from maekit.common.errors import UnreadableImage
from maekit.common.files import digest

Labels = tuple[str, ...]  # empty for an unlabelled image


@dataclass(frozen=True)
class Contents:
    """An open shard: each sample's path and labels, and a function from its index to its file's bytes."""

    paths: Sequence[str]
    labels: Sequence[Labels]
    read: Callable[[int], bytes]
    checksums: Sequence[int] | None = None  # of the original files, where a tar's index has them
    groups: Sequence[str] | None = None  # from --source.group_field; blank for an image of no group
    root: str | None = None  # the folder that the paths start from, if the images are loose files


class Shard(ABC):
    """Samples that are opened together: one tar, one table, or all the files of a folder."""

    count: int
    cache_share: float = 0.0  # the part of the shard cache that it fills while it is being read

    @abstractmethod
    def open(self) -> Contents: ...

    def prefetch(self) -> None:  # noqa: B027 - only remote shards have anything to do
        """Say that this shard is, or soon will be, in use."""


@dataclass(frozen=True)
class LabelCounts:
    """How many images each class has, and how many have any label."""

    classes: dict[str, int]  # images per class, in the order of the class ids
    labelled: int
    multi_label: bool

    @classmethod
    def of(cls, labels: Iterable[Labels], known_classes: Sequence[str] = ()) -> Self:
        label_sets = Counter(labels)
        counts: Counter[str] = Counter()
        for names, images in label_sets.items():
            counts.update(dict.fromkeys(names, images))
        ordered = [*known_classes, *sorted(counts.keys() - set(known_classes), key=natural_order)]
        return cls(
            {name: counts[name] for name in ordered},
            label_sets.total() - label_sets[()],
            any(len(names) > 1 for names in label_sets),
        )


@dataclass(frozen=True)
class Source:
    """One split of a data set. A sample's position counts through the shards in order."""

    name: str  # safe to show: it holds no credentials
    shards: Sequence[Shard]
    fingerprint: str  # the same for a copy of the data somewhere else
    modified: str = ""  # changes with any file's modification time
    shuffled: bool = False  # whether each shard is known to be a random sample of the whole
    known_classes: Sequence[str] = ()
    known_counts: LabelCounts | None = None
    label_origin: str = ""  # where the labels came from, in words
    label_problem: str = ""  # why there are none. Only a command that needs labels raises it
    has_fields: bool = False  # whether columns or tar members were chosen, as the `--source` settings can

    @cached_property
    def count(self) -> int:
        return sum(shard.count for shard in self.shards)

    @cached_property
    def label_counts(self) -> LabelCounts:
        return self.known_counts or LabelCounts.of(self.labels(), self.known_classes)

    @cached_property
    def starts(self) -> np.ndarray:
        """The position of each shard's first sample, and then the count."""
        return np.cumsum([0, *(shard.count for shard in self.shards)])

    def locate(self, positions: Sequence[int] | np.ndarray) -> list[tuple[int, int]]:
        """(shard, index in it) for positions in the whole source."""
        shards = np.searchsorted(self.starts, positions, side="right") - 1
        return list(zip(shards.tolist(), (np.asarray(positions) - self.starts[shards]).tolist(), strict=True))

    def open_shard(self, number: int) -> Contents:
        return self.shards[number].open()

    def spread(self, count: int) -> list[int]:
        """Positions from end to end. Of remote shards only the first is used, to spare downloads."""
        reach = self.shards[0].count if self.shards[0].cache_share else self.count
        return np.linspace(0, reach - 1, min(count, reach)).astype(int).tolist()

    def labels(self) -> Iterator[Labels]:
        for shard in self.shards:
            yield from shard.open().labels

    def sample(self, count: int) -> Self:
        """At most that many of the images, and always the same ones."""
        return self if count >= self.count else self.select(np.random.default_rng(0).permutation(self.count) < count)

    def select(self, chosen: np.ndarray) -> Self:
        """The samples that a mask over the whole source picks. The classes stay as they are."""
        masks = np.split(chosen, self.starts[1:-1])
        parts = [Subset(shard, np.flatnonzero(mask)) for shard, mask in zip(self.shards, masks, strict=True)]
        return replace(
            self,
            shards=[part for part in parts if part.count],
            fingerprint=digest(self.fingerprint, np.packbits(chosen).tobytes().hex()),
            known_classes=list(self.label_counts.classes),
            known_counts=None,
        )


Splits = dict[str, Callable[[], Source]]  # opened on demand, as that can be slow


@dataclass(frozen=True)
class Dataset:
    """All that was found in what the user named as data."""

    splits: Splits
    counts: dict[str, int] = field(default_factory=dict)  # of the splits that need not be opened to know them
    passed_over: Sequence[str] = ()  # how many files or rows, and why
    files: Sequence[Path] = ()  # the tables, Parquet files or single image that it reads


def joined(name: str, parts: Sequence[Source]) -> Source:
    return Source(
        name,
        [shard for part in parts for shard in part.shards],
        digest([part.fingerprint for part in parts]),
        digest([part.modified for part in parts]),
        has_fields=any(part.has_fields for part in parts),
    )


class Subset(Shard):
    """Some of another shard's samples."""

    def __init__(self, whole: Shard, indices: np.ndarray) -> None:
        self.whole, self.indices = whole, indices
        self.count, self.cache_share = len(indices), whole.cache_share

    def open(self) -> Contents:
        whole = self.whole.open()
        indices = self.indices.tolist()
        return Contents(
            [whole.paths[i] for i in indices],
            [whole.labels[i] for i in indices],
            lambda index: whole.read(indices[index]),
            whole.checksums and [whole.checksums[i] for i in indices],
            whole.groups and [whole.groups[i] for i in indices],
            whole.root,
        )

    def prefetch(self) -> None:
        self.whole.prefetch()


class Relabelled(Shard):
    """Another shard's samples, with labels that a function makes from each one's path and old labels."""

    def __init__(self, whole: Shard, relabel: Callable[[str, Labels], Labels]) -> None:
        self.whole = whole
        self.relabel = relabel
        self.count = whole.count
        self.cache_share = whole.cache_share

    def open(self) -> Contents:
        whole = self.whole.open()
        return replace(whole, labels=list(map(self.relabel, whole.paths, whole.labels)))

    def prefetch(self) -> None:
        self.whole.prefetch()


def a_few_files(shard: Shard, count: int) -> Iterator[bytes]:
    """Up to `count` samples from end to end, less any that cannot be read."""
    contents = shard.open()
    for index in range(0, shard.count, shard.count // count + 1):
        with suppress(UnreadableImage):
            yield contents.read(index)


def spot_check(shard: Shard) -> int:
    """A checksum of a few samples. It tells apart sets whose files have the same names and sizes."""
    return zlib.crc32(b"".join(a_few_files(shard, 8)))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Sorts `2` before `10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]{1,18})", name))], name
