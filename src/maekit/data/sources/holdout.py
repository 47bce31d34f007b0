"""Keeping training and validation apart. Copies of an image, and the images of a group, stay on one side."""

from collections import Counter, defaultdict

import numpy as np

from maekit.data.sources.content import checksums
from maekit.data.sources.source import Source

_MIN_TO_SPARE_ONE = 5


def held_out(source: Source, share: float) -> np.ndarray:
    """A mask of about `share` of each class. It depends on the images alone, not on their order, names or --seed."""
    labels = list(source.labels())
    counts = source.label_counts.classes
    rarity = {name: (count, name) for name, count in counts.items()}
    members = defaultdict(list)
    for position, key in enumerate(_unit_keys(source).tolist()):
        members[key].append(position)
    by_class = defaultdict(list)
    for key in sorted(members):  # checksums, so the order is a random one
        rarest = min((name for position in members[key] for name in labels[position]), key=rarity.__getitem__)
        by_class[rarest].append(members[key])

    held = np.zeros(source.count, dtype=bool)
    taken: Counter[str] = Counter()
    for name in sorted(by_class, key=rarity.__getitem__):
        quota = max(1, round(share * counts[name])) if counts[name] >= _MIN_TO_SPARE_ONE else 0
        for unit in sorted(by_class[name], key=lambda unit: len(unit) > 2 * max(quota, share * source.count / 2)):
            if taken[name] >= quota:
                break
            found = Counter(label for position in unit for label in labels[position])
            if all(taken[label] + count < counts[label] for label, count in found.items()):  # some must stay
                held[unit] = True
                taken.update(found)
    return held


def held_out_by_position(source: Source, share: float) -> np.ndarray:
    """The choice that run folders of format version 1 were begun with."""
    counts = source.label_counts.classes
    members = defaultdict(list)
    for position, labels in enumerate(source.labels()):
        members[min(labels, key=counts.__getitem__)].append(position)
    held = np.zeros(source.count, dtype=bool)
    generator = np.random.default_rng(0)
    for positions in members.values():
        if len(positions) >= _MIN_TO_SPARE_ONE:
            count = min(len(positions) - 1, max(1, round(share * len(positions))))
            held[generator.choice(positions, count, replace=False)] = True
    return held


def shared_with(source: Source, other: Source) -> np.ndarray:
    """A mask of the images that are also in the other source, or whose group is."""
    shared = np.isin(checksums(source), checksums(other))
    if (theirs := groups(other)) and (ours := groups(source)):
        named = set(theirs) - {""}
        shared |= [group in named for group in ours]
    return shared


def groups(source: Source) -> list[str] | None:
    found: list[str] = []
    for shard in source.shards:
        if not (of_shard := shard.open().groups):
            return None
        found += of_shard
    return found


def _unit_keys(source: Source) -> np.ndarray:
    """Equal for images that must stay together: the lowest checksum among them."""
    keys = checksums(source)
    if not (names := groups(source)):
        return keys
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    # A graph from each distinct image to its groups, as a copy may join two of them.
    distinct, images = np.unique(keys, return_inverse=True)
    _, group_ids = np.unique(names, return_inverse=True)
    grouped = np.array(names) != ""
    nodes = len(distinct) + group_ids.max() + 1
    edges = coo_array((np.ones(grouped.sum()), (images[grouped], len(distinct) + group_ids[grouped])), (nodes, nodes))
    count, units = connected_components(edges, directed=False)
    lowest = np.full(count, keys.max())
    np.minimum.at(lowest, units[images], keys)
    return lowest[units[images]]
