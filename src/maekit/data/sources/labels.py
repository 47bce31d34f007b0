"""From what a file calls a label to a model's class id."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from maekit.common.errors import MaekitError, abridged, require
from maekit.common.files import digest, read_text
from maekit.data.sources.source import Contents, Labels, Shard, Source

_MIN_TO_SPARE_ONE = 5


def parse_labels(value: object, separator: str | None = None) -> Labels:
    """A cell or JSON value as class names. Blank, null and NaN mean unlabelled."""
    if isinstance(value, list | tuple):
        return tuple(dict.fromkeys(name for item in value for name in parse_labels(item)))
    if value is None or value != value:
        return ()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if separator and isinstance(value, str):
        return parse_labels(value.split(separator))
    name = unicodedata.normalize("NFC", str(value).strip())  # macOS spells accents in folder names differently
    return (name,) if name else ()


def find_field(fields: Collection[str], asked: str | None, usual: Sequence[str], flag: str, where: str) -> str | None:
    """The column that the user named, or else the first with a usual name, whatever its case and spacing."""
    plain = {name.strip().lower().replace(" ", "_"): name for name in fields}
    if asked is None:
        return next((plain[name] for name in usual if name in plain), None)
    found = asked if asked in fields else plain.get(asked.strip().lower().replace(" ", "_"))
    require(found, f"{where} has no column {asked!r} for {flag}. It has {abridged(fields, 10)}.")
    return found


LABEL_FIELDS = ("label", "labels", "class", "classes", "class_name", "category", "fine_label", "cls", "target", "tags")


class Named(Shard):
    """A shard whose labels are indices, with names in their place."""

    def __init__(self, whole: Shard, names: Sequence[str]) -> None:
        self.whole, self.count, self.cache_share = whole, whole.count, whole.cache_share
        self.names = {name: name for name in names} | {str(index): name for index, name in enumerate(names)}

    def open(self) -> Contents:
        contents = self.whole.open()
        try:
            named = {labels: tuple(self.names[label] for label in labels) for labels in set(contents.labels)}
        except KeyError as error:
            raise MaekitError(f"The label {error} has no line in the --source.class_names file.") from None
        return replace(contents, labels=[named[labels] for labels in contents.labels])

    def prefetch(self) -> None:
        self.whole.prefetch()


def with_class_names(source: Source, file: str) -> Source:
    lines = read_text(Path(file)).rstrip().splitlines()
    names = [name for line in lines for name in parse_labels(line)]
    require(len(set(names)) == len(lines), f"{file} must hold one class name per line, with no blanks or repeats.")
    return replace(
        source,
        shards=[Named(shard, names) for shard in source.shards],
        fingerprint=digest(source.fingerprint, names),
        known_classes=names,
        known_counts=None,
    )


def match_classes(labels: Iterable[str], classes: Sequence[str], aliases: Mapping[str, int]) -> dict[str, int]:
    """The class id of each label that a model knows: by name, by alias or as an index. Others are left out."""
    ids = dict(aliases)
    if not any(name.isdecimal() for name in classes):  # where `10` is a name, it cannot also be an index
        ids |= {str(index): index for index in range(len(classes))}
    ids |= {name: index for index, name in enumerate(classes)}
    repeated = {name for index, name in enumerate(classes) if ids[name] != index}
    return {label: ids[label] for label in labels if label in ids and label not in repeated}


def class_ids(source: Source, classes: Sequence[str], aliases: Mapping[str, int]) -> dict[str, int]:
    present = [name for name, count in source.label_counts.classes.items() if count]
    ids = match_classes(present, classes, aliases)
    unknown = [name for name in present if name not in ids]
    require(
        not unknown,
        f"{source.name} has classes that the model does not know: {abridged(unknown)}. "
        f"The model has {abridged(classes)}.",
    )
    return ids


def labelled_part(source: Source) -> Source:
    require(
        source.label_counts.labelled,
        f"{source.name} has no labels. Use one folder per class, a label table, or --source.label_field.",
    )
    if source.label_counts.labelled == source.count:
        return source
    return source.select(np.array([bool(labels) for labels in source.labels()]))


def hold_out(source: Source, share: float) -> tuple[Source, Source | None]:
    """Set aside the same share of each class. The choice ignores --seed, so runs can be compared."""
    members: dict[str, list[int]] = {}
    counts = source.label_counts.classes
    for index, labels in enumerate(source.labels()):
        members.setdefault(min(labels, key=counts.__getitem__), []).append(index)  # by its rarest class
    held = np.zeros(source.count, dtype=bool)
    generator = np.random.default_rng(0)
    for indices in members.values():
        if len(indices) >= _MIN_TO_SPARE_ONE:
            count = min(len(indices) - 1, max(1, round(share * len(indices))))
            held[generator.choice(indices, count, replace=False)] = True
    return (source.select(~held), source.select(held)) if held.any() else (source, None)
