"""Which folders are classes."""

import re
from collections import Counter
from collections.abc import Mapping

from maekit.common.errors import MaekitError, abridged
from maekit.data.sources.labels import parse_labels, require_distinct
from maekit.data.sources.options import FOLDERS, SourceOptions
from maekit.data.sources.source import Labels
from maekit.data.sources.splits import split_name, tree_of, words

_CONTAINERS = {"images", "image", "imgs", "img", "photos", "pictures", "jpegimages", "data", "dataset", "datasets"}
_PARTS = {"part", "batch", "chunk"}  # with folders inside them
_PROJECT = {"doc", "docs", "assets", "figures", "figs", "examples", "samples", "results", "output", "outputs", "runs"}
_STRAY_SHARE = 0.1  # of the largest folder beside it


def folder_labels(
    images_in: Mapping[str, int], layout: Mapping[str, tuple[str, str]], where: str, options: SourceOptions
) -> dict[str, Labels]:
    """The labels of one split's folders. `layout` is what `find_splits` gave."""
    without_split = {folder: layout.get(folder, ("", folder))[1] for folder in images_in}
    merged: Counter[str] = Counter()
    for folder, count in images_in.items():
        merged[without_split[folder]] += count
    classes = _find_classes(merged, where, options)
    return {folder: classes[without_split[folder]] for folder in images_in}


def _find_classes(images_in: Mapping[str, int], where: str, options: SourceOptions) -> dict[str, Labels]:
    """The classes are the first level of folders that do more than wrap or contain the rest."""
    literally = options.labels == FOLDERS  # the first level with several folders, whatever they are called
    below = {folder: folder for folder in images_in if folder}  # what is left of each path
    while True:
        sizes: Counter[str] = Counter()
        direct: Counter[str] = Counter()
        for folder, rest in below.items():
            name, _, deeper = rest.partition("/")
            sizes[name] += images_in[folder]
            direct[name] += 0 if deeper else images_in[folder]
        if not literally:
            least = _STRAY_SHARE * max(sizes.values(), default=0)
            sizes = Counter(
                {name: size for name, size in sizes.items() if size > least or name.lower() not in _PROJECT}
            )
        below = {folder: rest for folder, rest in below.items() if rest.partition("/")[0] in sizes}
        is_wrapper = len(sizes) == 1 and 2 * direct.total() < sizes.total()
        if not sizes or not (is_wrapper or (not literally and _are_containers(sizes, direct))):
            break
        below = {folder: deeper for folder, rest in below.items() if (deeper := rest.partition("/")[2])}

    if not literally and len(sizes) > 1:
        _refuse_uneven(sizes, direct, below, where)
    labels = {name: () if split_name(name) == "unlabeled" else parse_labels(name) for name in sizes}
    if not options.class_names:
        require_distinct((name for found in labels.values() for name in found), lambda _: where)
    return {folder: labels[below[folder].partition("/")[0]] if folder in below else () for folder in images_in}


def _are_containers(sizes: Counter[str], direct: Counter[str]) -> bool:
    """As `images`, or `images_part_1` and `images_part_2`."""
    stems = {re.sub(r"\d+", "", name) for name in sizes}
    usual = _CONTAINERS if any(direct[name] for name in sizes) else _CONTAINERS | _PARTS
    if len(sizes) == 1:
        return set(words(*stems)) <= usual and bool(words(*stems))
    return len(stems) == 1 and bool(usual & set(words(*stems)))


def _refuse_uneven(sizes: Counter[str], direct: Counter[str], below: Mapping[str, str], where: str) -> None:
    """One folder may hold the real classes, with other things beside it."""
    name, size = sizes.most_common(1)[0]
    inside = sorted(tree_of(list(below.values())).get(f"{name}/", ()))
    dominates = len(inside) > 2 and size >= (1 - _STRAY_SHARE) * sizes.total()
    if not direct[name] and (dominates or name.lower() in _CONTAINERS | {"src"}):
        folder = next(folder.removesuffix(rest) + name for folder, rest in below.items() if rest.startswith(f"{name}/"))
        raise MaekitError(
            f"The classes of {where} may be {abridged(sorted(sizes), 3)}, or lie inside {folder!r}, which holds "
            f"{abridged(inside, 3)}. For the first, add --source.labels folders. "
            "For the second, name that folder as the data."
        )
