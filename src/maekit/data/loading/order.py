"""Which sample stands at each position of the endless training stream.

Each epoch lays the shards end to end in a new order and cuts that line into equal lanes. Positions take turns among
the lanes, and a lane reads one shard at a time, in a new order too. So only as many shards as lanes are open at once,
every sample comes once per epoch, and any position is found without visiting the ones before it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from maekit.common.lru import LruCache

_MAX_LANES = 32
_SHARDS_PER_LANE = 8
_LANES_FOR_SORTED_SHARDS = 16
_USES = ("rows", "shards", "samples", "replay")


def generator(seed: int, use: str, *counters: int) -> np.random.Generator:
    """One generator for each use of the seed, and for each step, epoch or shard."""
    return np.random.default_rng([seed, _USES.index(use), *counters])


def default_lanes(shard_count: int, shuffled: bool) -> int:
    """Few enough to leave most shards out of the cache; more where a shard may hold a single class."""
    fewest = 1 if shuffled else min(shard_count, _LANES_FOR_SORTED_SHARDS)
    return max(fewest, min(_MAX_LANES, shard_count // _SHARDS_PER_LANE))


class Order:
    def __init__(self, counts: Sequence[int], seed: int, lanes: int) -> None:
        self.counts, self.seed, self.total = np.array(counts), seed, sum(counts)
        self.lanes = min(lanes, len(counts))
        self._lines = LruCache(self._line, 2)
        self._shuffles = LruCache(self._shuffle, self.lanes + 2)

    def lane(self, positions: np.ndarray) -> np.ndarray:
        return positions % self.total % self.lanes

    def shards(self, positions: np.ndarray) -> list[int]:
        return list(dict.fromkeys(shard for _, shard, _ in self._places(positions)))

    def samples(self, positions: np.ndarray) -> list[tuple[int, int]]:
        """(shard, index in it) for each position."""
        return [(shard, int(self._shuffles[epoch, shard][turn])) for epoch, shard, turn in self._places(positions)]

    def _places(self, positions: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """(epoch, shard, how many of the shard's samples come first) for each position."""
        epochs, within = np.divmod(positions, self.total)
        depth, lanes = np.divmod(within, self.lanes)
        length, longer = divmod(self.total, self.lanes)
        on_line = lanes * length + np.minimum(lanes, longer) + depth
        shards, turns = np.empty_like(positions), np.empty_like(positions)
        for epoch in set(epochs.tolist()):
            order, starts = self._lines[epoch]
            chosen = epochs == epoch
            slots = np.searchsorted(starts, on_line[chosen], side="right") - 1
            shards[chosen], turns[chosen] = order[slots], on_line[chosen] - starts[slots]
        return zip(epochs.tolist(), shards.tolist(), turns.tolist(), strict=True)

    def _line(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        order = generator(self.seed, "shards", epoch).permutation(len(self.counts))
        return order, np.cumsum(self.counts[order]) - self.counts[order]

    def _shuffle(self, key: tuple[int, int]) -> np.ndarray:
        return generator(self.seed, "samples", *key).permutation(self.counts[key[1]])
