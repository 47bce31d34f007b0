"""Whole uint8 batches, built in worker processes. A training batch is a function of (seed, step)."""

import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from maekit.batch import Batch, Size
from maekit.chance import purpose, uniform
from maekit.data.decode import Picture
from maekit.data.order import Recent
from maekit.data.source import Contents, Labels, Source
from maekit.data.stream import Stream
from maekit.data.views import CROP_DRAWS, CentreView, CropConfig, random_view
from maekit.errors import MaekitError, UnreadableImage, some

_CROP = purpose("crop")
_STAND_IN_TRIES = 50


@dataclass(frozen=True)
class TrainingBatches:
    streams: Sequence[Stream]  # their rows follow one another in the global batch
    size: Size
    crop: CropConfig
    class_count: int
    seed: int
    early_sizes: Sequence[tuple[int, Size]] = ()  # (the step it ends at, size), for progressive resolution
    replayed_steps: int | None = None  # only this many different batches, repeated in changing order

    def load(self, steps: range, parts: Sequence[slice], workers: int, pin: bool = False) -> Iterator[Batch]:
        """For each step, one batch per slice of the global batch's rows."""
        return _load(self.build, ((step, rows) for step in steps for rows in parts), workers, pin)

    def build(self, key: tuple[int, slice]) -> Batch:
        step, rows = self._replayed(key[0]), key[1]
        size = next((size for end, size in self.early_sizes if key[0] < end), self.size)
        all_rows = sum(stream.rows for stream in self.streams)
        seeds = torch.from_numpy(np.random.default_rng([self.seed, 0, step]).integers(2**63, size=all_rows)[rows])
        draws = iter(uniform(seeds, CROP_DRAWS, _CROP).tolist())
        builder, first = _BatchBuilder(len(seeds), size, self.class_count), 0
        for stream in self.streams:
            for shard, index in stream.samples(step, slice(max(0, rows.start - first), max(0, rows.stop - first))):
                self._add(builder, stream, shard, index, size, next(draws))
            first += stream.rows
        return builder.batch(seeds, step=step, first_row=rows.start)

    def _add(self, builder: "_BatchBuilder", stream: Stream, shard: int, index: int, size: Size, draws: Any) -> None:
        """The next readable image stands in for a bad one, so that shapes and step counts never change."""
        for _ in range(_STAND_IN_TRIES):
            contents = stream.contents[shard]
            if builder.add(
                contents, index, lambda picture: random_view(picture, size, self.crop, draws), stream.class_ids
            ):
                return
            index += 1
            if index == len(contents.paths):
                shard, index = (shard + 1) % len(stream.source.shards), 0
        path, reason = next(reversed(builder.unreadable.items()))
        raise MaekitError(f"Too many images in a row cannot be read: {some(builder.unreadable)}. {path}: {reason}.")

    def _replayed(self, step: int) -> int:
        if self.replayed_steps is None or step < self.replayed_steps:
            return step
        round_number, place = divmod(step, self.replayed_steps)
        return int(self._replay_orders[round_number][place])

    @cached_property
    def _replay_orders(self) -> Recent[int, np.ndarray]:
        return Recent(self._replay_order, 2)

    def _replay_order(self, round_number: int) -> np.ndarray:
        return np.random.default_rng([self.seed, 3, round_number]).permutation(self.replayed_steps or 0)


class OrderedBatches:
    """Each image once, in the source's order. Images that cannot be read are named and left out."""

    def __init__(
        self,
        source: Source,
        view: CentreView,
        batch_size: int,
        class_ids: Mapping[str, int] | None = None,
        class_count: int = 0,
    ) -> None:
        self.source, self.view, self.batch_size = source, view, batch_size
        self.class_ids, self.class_count = class_ids, class_count
        self._starts = np.cumsum([0, *(shard.count for shard in source.shards)])
        self._contents = Recent(self._open, 2)

    def share(self, rank: int = 0, world_size: int = 1) -> range:
        """The first position of each batch of one process. Batches are the same for any number of processes."""
        starts = range(0, self.source.count, self.batch_size)
        return starts[len(starts) * rank // world_size : len(starts) * (rank + 1) // world_size]

    def load(self, starts: range, workers: int, pin: bool = False) -> Iterator[Batch]:
        keys = (range(start, min(start + self.batch_size, self.source.count)) for start in starts)
        return _load(self.build, keys, min(workers, len(starts) - 1) if starts else 0, pin)

    def build(self, positions: Sequence[int]) -> Batch:
        """A sample's seed is its position."""
        builder, kept = _BatchBuilder(len(positions), self.view.size, self.class_count), []
        for position, shard in zip(positions, np.searchsorted(self._starts, positions, side="right") - 1, strict=True):
            if builder.add(self._contents[shard], int(position - self._starts[shard]), self.view, self.class_ids):
                kept.append(position)
        return builder.batch(torch.tensor(kept, dtype=torch.int64))

    def _open(self, shard: int) -> Contents:
        for upcoming in self.source.shards[shard : shard + 2]:
            if upcoming.cache_share <= 0.25:
                upcoming.prefetch()
        return self.source.shards[shard].open()


class _BatchBuilder:
    def __init__(self, capacity: int, size: Size, class_count: int) -> None:
        self.images = torch.empty(capacity, *size, 3, dtype=torch.uint8)
        self.targets = np.zeros((capacity, class_count), dtype=bool)
        self.paths: list[str] = []
        self.unreadable: dict[str, str] = {}

    def add(
        self, contents: Contents, index: int, view: Callable[[Picture], Tensor], class_ids: Mapping[str, int] | None
    ) -> bool:
        row = len(self.paths)
        try:
            self.images[row] = view(Picture(contents.read(index)))
        except UnreadableImage as error:
            self.unreadable[contents.paths[index]] = str(error)
            return False
        labels: Labels = contents.labels[index]
        if class_ids is not None:
            for label in labels:
                self.targets[row, class_ids[label]] = True
        self.paths.append(contents.paths[index])
        return True

    def batch(self, seeds: Tensor, step: int = 0, first_row: int = 0) -> Batch:
        count = len(self.paths)
        images, targets = self.images[:count].permute(0, 3, 1, 2), torch.from_numpy(self.targets[:count])
        return Batch(images, targets, seeds, self.paths, self.unreadable, step, first_row)


class _Built(Dataset[Any]):
    """Returns errors rather than raising them, as a DataLoader would bury them in a traceback."""

    def __init__(self, build: Callable[[Any], Batch]) -> None:
        self.build = build

    def __getitem__(self, key: Any) -> Batch | Exception:
        try:
            return self.build(key)
        except (MaekitError, OSError) as error:
            return error


def _load(build: Callable[[Any], Batch], keys: Iterable[Any], workers: int, pin: bool) -> Iterator[Batch]:
    # Its own generator, so that starting a loader does not move the global one.
    loader = DataLoader(
        _Built(build),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),
    )
    for batch in loader:
        if isinstance(batch, Exception):
            raise batch
        yield batch


def _ignore_stop_signals(_: int) -> None:
    """Workers must outlive the signal that makes the main process save and stop."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
