"""Keeping training and validation apart. Copies of an image, and the images of a group, stay on one side."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from maekit.common.console import say
from maekit.data.sources.content import checksums
from maekit.data.sources.source import Source

_MIN_TO_SPARE_ONE = 5


def held_out(source: Source, share: float) -> np.ndarray:
    """A mask of about `share` of each class. It depends on the images alone, not on their order, names or --seed."""
    labels = list(source.labels())
    counts = source.label_counts.classes
    held = np.zeros(source.count, dtype=bool)
    taken: Counter[str] = Counter()
    for name, units in _units_by_class(source).items():
        quota = max(1, round(share * counts[name])) if counts[name] >= _MIN_TO_SPARE_ONE else 0
        for unit in sorted(units, key=lambda unit: len(unit) > 2 * max(quota, share * source.count / 2)):
            if taken[name] >= quota:
                break
            found = Counter(label for position in unit for label in labels[position])
            if all(taken[label] + count < counts[label] for label, count in found.items()):  # some must stay
                held[unit] = True
                taken.update(found)
    return held


def assign_folds(source: Source, count: int, learnt_before: Sequence[int] | np.ndarray = ()) -> np.ndarray:
    """Each image's fold, with the classes spread evenly.

    It is -1 where holding an image out would empty its class, or where its checksum is among those learnt before.
    """
    folds = np.full(source.count, -1)
    sizes = np.zeros(count, int)
    for units in _units_by_class(source).values():
        of_class = np.zeros(count, int)
        for unit in sorted(units, key=len, reverse=True) if len(units) > 1 else []:
            fold = folds[unit] = np.lexsort([sizes, of_class])[0]
            of_class[fold] += len(unit)
            sizes[fold] += len(unit)
    return np.where(np.isin(checksums(source), learnt_before), -1, folds)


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


def unseen_part(source: Source, trained_on: np.ndarray) -> Source | None:
    """The images whose checksums are not among those of `trained_on`, if there are any."""
    seen = np.isin(checksums(source), trained_on) if len(trained_on) else np.zeros(1, bool)
    if seen.all():
        return None
    if seen.any():
        say(f"The model has learnt from the labels of {seen.sum():,} images of {source.name}, so those are not scored.")
        return source.select(~seen)
    return source


def groups(source: Source) -> list[str] | None:
    found: list[str] = []
    for shard in source.shards:
        if not (of_shard := shard.open().groups):
            return None
        found += of_shard
    return found


def _units_by_class(source: Source) -> dict[str, list[list[int]]]:
    """Positions that must stay together, under the rarest of their classes. The rarest class comes first."""
    labels = list(source.labels())
    rarity = {name: (count, name) for name, count in source.label_counts.classes.items()}
    members = defaultdict(list)
    for position, key in enumerate(_unit_keys(source).tolist()):
        members[key].append(position)
    by_class = defaultdict(list)
    for key in sorted(members):  # checksums, so the order is a random one
        rarest = min((name for position in members[key] for name in labels[position]), key=rarity.__getitem__)
        by_class[rarest].append(members[key])
    return {name: by_class[name] for name in sorted(by_class, key=rarity.__getitem__)}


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
