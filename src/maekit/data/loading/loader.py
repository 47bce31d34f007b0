"""Whole batches of pixels from 0 to 255. A training batch is a function of (seed, step)."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from maekit.common.errors import MaekitError, UnreadableImage, abridged
from maekit.common.lru import LruCache
from maekit.common.rng import purpose, uniform
from maekit.data.augment.randaugment import grey
from maekit.data.batch import Batch, Batches
from maekit.data.images.centre import AnyPicture, centre_view, open_picture
from maekit.data.images.decode import Picture
from maekit.data.images.geometry import Size
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.device_decode import DeviceCrop, UndecodedRows, suits_device
from maekit.data.loading.order import generator
from maekit.data.loading.resize import resize
from maekit.data.loading.sampler import Sampler
from maekit.data.loading.views import CROP_DRAWS, CropConfig, random_crop
from maekit.data.loading.workers import build_in_workers
from maekit.data.sources.source import Contents, Labels, Source

_CROP = purpose("crop")
_STAND_IN_TRIES = 50
Sample = tuple[int, int]  # a shard, and an index in it


@dataclass(frozen=True)
class TrainLoader:
    """Builds any rows of any step's batch: it picks the samples, decodes them and crops them."""

    samplers: Sequence[Sampler]  # their rows follow one another in the global batch
    preprocessing: Preprocessing
    crop: CropConfig
    class_count: int
    seed: int
    early_sizes: Sequence[tuple[int, Size]] = ()  # (the step it ends at, size), for progressive resolution
    replayed_steps: int | None = None  # only this many different batches, repeated in changing order
    decode_on_device: bool = False

    def load(self, steps: range, microbatches: Sequence[slice], workers: int, pin: bool = False) -> Batches:
        """For each step, one batch per slice of the global batch's rows."""
        keys = ((step, rows) for step in steps for rows in microbatches)
        largest = max(rows.stop - rows.start for rows in microbatches)
        return build_in_workers(self.build, keys, largest * _image_bytes(self.preprocessing), workers, pin)

    def size_at(self, step: int) -> Size:
        return next((size for end, size in self.early_sizes if step < end), self.preprocessing.size)

    def build(self, key: tuple[int, slice]) -> Batch:
        step, rows = key
        size = self.size_at(step)
        step = self._replayed(step)
        batch_size = sum(sampler.rows for sampler in self.samplers)
        seeds = torch.from_numpy(generator(self.seed, "rows", step).integers(2**63, size=batch_size)[rows])
        crop_draws = iter(uniform(seeds, CROP_DRAWS, _CROP).tolist())

        builder = _BatchBuilder(len(seeds), replace(self.preprocessing, size=size), self.class_count)
        first_row, first_position, positions = 0, 0, []
        for sampler in self.samplers:
            own_rows = slice(max(0, rows.start - first_row), max(0, rows.stop - first_row))
            pictures = LruCache(partial(self._picture, sampler), 2)  # repeats come two images at a time
            for sample in sampler.samples(step, own_rows):
                shard, index = self._add(builder, sampler, pictures, sample, next(crop_draws))
                positions.append(first_position + int(sampler.source.starts[shard]) + index)
            first_row += sampler.rows
            first_position += sampler.source.count
        return replace(builder.batch(seeds), step=step, first_row=rows.start, positions=positions)

    def _add(
        self,
        builder: "_BatchBuilder",
        sampler: Sampler,
        pictures: LruCache[Sample, AnyPicture],
        sample: Sample,
        draws: list[float],
    ) -> Sample:
        """The next readable image stands in for a bad one, so that shapes and step counts never change."""
        shard, index = sample
        for _ in range(_STAND_IN_TRIES):
            contents = sampler.contents[shard]
            try:
                picture = pictures[shard, index]
                crop = random_crop(picture, builder.size, self.crop, draws, self.preprocessing.squash)
                if self.decode_on_device and isinstance(picture, Picture) and suits_device(picture):
                    builder.undecoded[picture.data].append(DeviceCrop(len(builder.paths), contents.paths[index], crop))
                    builder.add(contents, index, None, sampler.class_ids)
                else:
                    builder.add(contents, index, crop.view(picture, builder.size), sampler.class_ids)
                return shard, index
            except UnreadableImage as error:
                builder.unreadable[contents.paths[index]] = str(error)
            index += 1
            if index == len(contents.paths):
                shard, index = (shard + 1) % len(sampler.source.shards), 0
        path, reason = next(reversed(builder.unreadable.items()))
        raise MaekitError(f"Too many images in a row cannot be read: {abridged(builder.unreadable)}. {path}: {reason}.")

    def _replayed(self, step: int) -> int:
        if self.replayed_steps is None or step < self.replayed_steps:
            return step
        round_number, place = divmod(step, self.replayed_steps)
        return int(self._replay_orders[round_number][place])

    @cached_property
    def _replay_orders(self) -> LruCache[int, np.ndarray]:
        return LruCache(self._replay_order, 2)

    def _replay_order(self, round_number: int) -> np.ndarray:
        return generator(self.seed, "replay", round_number).permutation(self.replayed_steps or 0)

    def _picture(self, sampler: Sampler, sample: Sample) -> AnyPicture:
        return open_picture(sampler.contents[sample[0]].read(sample[1]), self.preprocessing, sampler.repeats > 1)


class OrderedLoader:
    """Each image once, in the source's order. Images that cannot be read are named and left out."""

    def __init__(
        self,
        source: Source,
        preprocessing: Preprocessing,
        batch_size: int,
        class_ids: Mapping[str, int] | None = None,
        class_count: int = 0,
    ) -> None:
        self.source = source
        self.preprocessing = preprocessing
        self.batch_size = batch_size
        self.class_ids = class_ids
        self.class_count = class_count
        self._contents = LruCache(self._open, 2)

    def share(self, rank: int = 0, world_size: int = 1) -> range:
        """The first position of each batch of one process. Batches are the same for any number of processes."""
        starts = range(0, self.source.count, self.batch_size)
        return starts[len(starts) * rank // world_size : len(starts) * (rank + 1) // world_size]

    def load(self, starts: range, workers: int, pin: bool = False) -> Batches:
        keys = (range(start, min(start + self.batch_size, self.source.count)) for start in starts)
        batch_bytes = self.batch_size * _image_bytes(self.preprocessing)
        return build_in_workers(self.build, keys, batch_bytes, min(workers, len(starts) - 1) if starts else 0, pin)

    def build(self, positions: Sequence[int]) -> Batch:
        """A sample's seed is its position."""
        builder, kept = _BatchBuilder(len(positions), self.preprocessing, self.class_count), []
        for position, (shard, index) in zip(positions, self.source.locate(positions), strict=True):
            contents = self._contents[shard]
            try:
                picture = open_picture(contents.read(index), self.preprocessing)
                builder.add(contents, index, centre_view(picture, self.preprocessing, resize), self.class_ids)
                kept.append(position)
            except UnreadableImage as error:
                builder.unreadable[contents.paths[index]] = str(error)
        return builder.batch(torch.tensor(kept, dtype=torch.int64))

    def _open(self, shard: int) -> Contents:
        for upcoming in self.source.shards[shard : shard + 2]:
            if upcoming.cache_share <= 0.25:
                upcoming.prefetch()
        return self.source.open_shard(shard)


def as_channels(images: Tensor, channels: int) -> Tensor:
    """8-bit pictures are decoded in colour, also for a grey model."""
    return images if images.shape[1] == channels else grey(images.float()).round().byte()


def _image_bytes(preprocessing: Preprocessing) -> int:
    return math.prod(preprocessing.size) * preprocessing.channels * (4 if preprocessing.value_range else 1)


class _BatchBuilder:
    def __init__(self, capacity: int, preprocessing: Preprocessing, class_count: int) -> None:
        self.size = preprocessing.size
        self.channels = preprocessing.channels
        if preprocessing.value_range:  # laid out as the views are
            self.images = torch.empty(capacity, preprocessing.channels, *self.size).permute(0, 2, 3, 1)
        else:
            self.images = torch.empty(capacity, *self.size, 3, dtype=torch.uint8)
        self.targets = np.zeros((capacity, class_count), dtype=bool)
        self.paths: list[str] = []
        self.unreadable: dict[str, str] = {}
        self.undecoded: dict[bytes, list[DeviceCrop]] = defaultdict(list)

    def add(self, contents: Contents, index: int, view: Tensor | None, class_ids: Mapping[str, int] | None) -> None:
        row = len(self.paths)
        if view is not None:
            self.images[row] = view
        labels: Labels = contents.labels[index]
        if class_ids is not None:
            for label in labels:
                self.targets[row, class_ids[label]] = True
        self.paths.append(contents.paths[index])

    def batch(self, seeds: Tensor) -> Batch:
        count = len(self.paths)
        images, targets = self.images[:count].permute(0, 3, 1, 2), torch.from_numpy(self.targets[:count])
        images = as_channels(images, self.channels)
        undecoded = UndecodedRows(self.undecoded) if self.undecoded else None
        return Batch(images, targets, seeds, self.paths, self.unreadable, undecoded=undecoded)
