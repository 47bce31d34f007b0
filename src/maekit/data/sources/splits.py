"""Telling the names of splits from the names of classes."""

import re
from collections.abc import Collection

_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev", "eval"),
    "test": ("test", "testing"),
    "unlabeled": ("unlabeled", "unlabelled"),
}
_SPLITS = {spelling: split for split, spellings in _SPELLINGS.items() for spelling in spellings}
_WORD = re.compile(r"[A-Za-z]+")


def split_name(name: str) -> str:
    """One spelling for each of the usual splits."""
    return _SPLITS.get(name.lower(), name)


def split_of_file(name: str) -> str:
    """The last split that a name such as `imagenet-val-0001.tar` mentions."""
    return next((_SPLITS[word] for word in reversed(_WORD.findall(name.lower())) if word in _SPLITS), "train")


def folders_by_split(names: Collection[str], nested: Collection[str]) -> dict[str, str]:
    """Nothing if the folders look like classes, of which `train` may be one. `nested` ones hold further folders."""
    plain = {split_name(name): name for name in names}
    if "train" in plain and (
        "validation" in plain or plain.keys() <= _SPELLINGS.keys() or ("test" in plain and plain["train"] in nested)
    ):
        return plain
    # As `seg_train` and `seg_test`: names that differ only in their split.
    stems = {_WORD.sub(lambda word: "" if word[0].lower() in _SPLITS else word[0], name) for name in names}
    worded = {split_of_file(name): name for name in names}
    return worded if len(stems) == 1 and len(worded) == len(names) > 1 else {}
