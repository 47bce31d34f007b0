"""Telling the names of splits from the names of classes, in any tree of folders."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from maekit.common.errors import MaekitError, abridged

OTHER = "other"  # the split of images that lie outside all the others
_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev", "eval"),
    "test": ("test", "testing"),
    "unlabeled": ("unlabeled", "unlabelled"),
}
_SPLITS = {spelling: split for split, spellings in _SPELLINGS.items() for spelling in spellings}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

Tree = Mapping[str, set[str]]  # each folder's subfolders. A folder's path ends in a slash, and the root's is empty


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def split_name(name: str) -> str:
    """One spelling for each of the usual splits."""
    return _SPLITS.get(name.lower(), name)


def usual_names(names: Collection[str]) -> dict[str, str]:
    """`split_name` for each, unless two would then have one name."""
    usual: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (name != split_name(name), name.lower() == "eval")):
        usual[name] = name if split_name(name) in usual.values() else split_name(name)
    return usual


def split_in(name: str) -> str | None:
    """The last split that a name such as `imagenet-val-0001.tar` or `PublicTest` mentions."""
    return next((_SPLITS[word] for word in reversed(words(name)) if word in _SPLITS), None)


def folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def tree_of(folders: Collection[str]) -> Tree:
    tree: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        while folder:
            parent = folder_of(folder[:-1])
            name = folder[len(parent) : -1]
            if name in tree[parent]:
                break
            tree[parent].add(name)
            folder = parent
    return tree


def find_splits(images_in: Mapping[str, int], where: str) -> dict[str, tuple[str, str]]:
    """For each folder of images: its split, and its path without the split's folder. Empty without splits."""
    tree = tree_of(images_in)
    roots = {f"{parent}{name}/": split for parent in list(tree) for name, split in _splits_among(tree, parent).items()}
    # One class may have lost all its folders but `train/`.
    depths = {root.count("/") for root in roots}
    for parent in list(tree):
        if parent.count("/") + 1 in depths:
            roots = {
                f"{parent}{name}/": _SPLITS[name.lower()] for name in tree[parent] if name.lower() in _SPLITS
            } | roots
    if not roots:
        return {}

    found = {folder: _locate(folder, roots) for folder in images_in}
    beside = {folder_of(root[:-1]) for root in roots}
    totals: Counter[bool] = Counter()
    for folder, (split, _) in found.items():
        totals[split == OTHER] += 0 if folder in beside else images_in[folder]
    if totals[True] > totals[False]:
        raise MaekitError(
            f"The data in {where} may be the splits {abridged(sorted(roots), 3)}, or the {totals[True]:,} images "
            "outside them. For the first, name the splits' folder. For the second, add --source.splits false."
        )
    above = folder_of(os.path.commonprefix(list(beside)))  # noqa: RUF071
    return {folder: (split, rest.removeprefix(above)) for folder, (split, rest) in found.items()}


def files_by_split(paths: Sequence[str]) -> dict[str, list[int]]:
    """The indices of tars or Parquet files by split: that of their folder, or else the one in their name."""
    common = folder_of(os.path.commonprefix(list(paths)))  # noqa: RUF071
    relative = [path.removeprefix(common) for path in paths]
    by_split = defaultdict(list)
    for index, path in enumerate(relative):
        by_split[split_in(folder_of(path)) or split_in(path) or "train"].append(index)
    return by_split


def _locate(folder: str, roots: Mapping[str, str]) -> tuple[str, str]:
    """The outermost split wins."""
    start = 0
    while end := folder.find("/", start) + 1:
        if split := roots.get(folder[:end]):
            return split, folder[:start] + folder[end:]
        start = end
    return OTHER, folder


def _splits_among(tree: Tree, parent: str) -> dict[str, str]:
    """Each subfolder's split, or nothing if they look like classes, of which `train` or `test_tube` may be one."""
    names = tree[parent]
    mentions = {name: [word for word in words(name) if word in _SPLITS] for name in names}
    named = {name: found[0] for name, found in mentions.items() if len({_SPLITS[word] for word in found}) == 1}
    if len(names) < 2 or not named or not _are_splits(tree, parent, named):
        return {}
    # Beside `val/`, an `eval/` may well be the test set, so it stays a split of its own.
    usual = {
        min(set(spellings) & set(named.values()), key=spellings.index, default="") for spellings in _SPELLINGS.values()
    }
    return {name: _SPLITS[named[name]] if named.get(name) in usual else name for name in names}


def _are_splits(tree: Tree, parent: str, named: Mapping[str, str]) -> bool:
    inside = {name: tree.get(f"{parent}{name}/", set()) for name in tree[parent]}
    by_stem = defaultdict(set)
    for name, word in named.items():
        by_stem[tuple(other for other in words(name) if other != word)].add(_SPLITS[word])
    if any(len(splits) > 1 for splits in by_stem.values()):  # as `train` and `val`, or `seg_train` and `seg_test`
        return True
    if len(set().union(*by_stem.values())) > 1:  # as `train_images` and `test`
        return len(named) == len(inside) or (2 * len(named) >= len(inside) and any(inside[name] for name in named))
    # A lone `train` that holds classes, beside folders that hold the same ones or none.
    classes = set().union(*(inside[name] for name in named if split_name(name) == "train"))
    return len(classes) > 1 and all(not others or others & classes for others in inside.values())
