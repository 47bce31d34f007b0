"""The rows that one source gives to each step's global batch."""

import math
from collections.abc import Mapping

import numpy as np

from maekit.common.errors import require
from maekit.common.lru import LruCache
from maekit.data.loading.order import Order, default_lanes
from maekit.data.sources.source import Source


class Sampler:
    """Which samples of one source fill `rows` rows of each global batch."""

    def __init__(
        self,
        source: Source,
        rows: int,
        seed: int,
        class_ids: Mapping[str, int] | None = None,
        repeats: int = 1,
        lanes: int | None = None,
    ) -> None:
        """Each image fills `repeats` rows of its batch. Without `class_ids`, labels are ignored."""
        self.source = source
        self.rows = rows
        self.class_ids = class_ids
        self.repeats = repeats
        self.steps_per_epoch = source.count / rows
        self.images_per_step = math.ceil(rows / repeats)
        counts = [shard.count for shard in source.shards]
        # Two images at a time, as a b a b: an image's rows lie together, to share a decode, but mix with another's.
        pairs, places = np.divmod(np.arange(rows), 2 * repeats)
        self._image_of_row = np.minimum(2 * pairs + places % 2, self.images_per_step - 1)
        self.order = Order(counts, seed, lanes or default_lanes(len(counts), source.shuffled))
        self.contents = LruCache(source.open_shard, self.order.lanes + 2)
        self._lookahead = self.order.lanes * max(1, int(np.median(counts)) // 2)
        cache_needed = self.order.lanes * max(shard.cache_share for shard in source.shards)
        require(
            cache_needed <= 1,
            f"The shard cache is {cache_needed:.1f} times too small for the {self.order.lanes} shards of {source.name} "
            "that are read at once. Raise --source.cache_gb, or lower --source.open_shards.",
        )
        self._prefetches = 0 < cache_needed <= 0.5

    def samples(self, step: int, rows: slice) -> list[tuple[int, int]]:
        """(shard, index) for some rows of a step."""
        positions = np.arange(step * self.images_per_step, (step + 1) * self.images_per_step)
        # Neighbouring rows share lanes, so a machine needs only its share of the shards. Lanes of shards that may
        # hold one class each are paired, as neighbours are also each other's partners in mixup.
        groups = self.order.lane(positions) // (1 if self.source.shuffled else 2)
        positions = positions[np.argsort(groups, kind="stable")][self._image_of_row[rows]]
        if self._prefetches:
            for shard in self.order.shards(np.concatenate([positions, positions + self._lookahead])):
                self.source.shards[shard].prefetch()
        return self.order.samples(positions)
