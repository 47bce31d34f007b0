"""From what a file calls a label to a model's class id."""

import ast
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from maekit.common.errors import MaekitError, abridged, require
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Labels, Source

LABEL_FIELDS = ("label", "labels", "class", "classes", "class_name", "category", "fine_label", "cls", "target", "tags")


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


def parse_label_column(cells: Sequence[Any], options: SourceOptions, place: Callable[[int], str]) -> list[Labels]:
    """Each cell's labels, by what the whole column looks like. `place` names a row in a message."""
    keys = [tuple(cell) if isinstance(cell, list) else str(cell) if isinstance(cell, dict) else cell for cell in cells]
    values = {key: _as_list(key) for key in dict.fromkeys(keys)}
    lists = [value for value in values.values() if isinstance(value, tuple) and value]
    if len({len(items) for items in lists}) == 1 and len(lists[0]) > 1 and {*parse_labels(lists)} <= {"0", "1"}:
        values = {
            key: [i for i, item in enumerate(value or ()) if parse_labels(item) == ("1",)]
            for key, value in values.items()
        }
    labels = {key: parse_labels(value, options.separator) for key, value in values.items()}

    names = dict.fromkeys(name for found in labels.values() for name in found)
    if all(re.fullmatch(r"-?[0-9]+(\.0)?", name) for name in names):  # pandas writes `3.0` in a column with a blank
        whole = {name: name.removesuffix(".0") for name in names}
        no_label = "-1" if set(whole.values()) != {"-1", "1"} else None
        labels = {key: tuple(whole[name] for name in found if whole[name] != no_label) for key, found in labels.items()}

    def place_of(name: str) -> str:
        return place(next(row for row, key in enumerate(keys) if name in labels[key]))

    if broken := next((name for name in names if "\n" in name), None):
        raise MaekitError(f"{place_of(broken)}: a line break, or a quote never closed.")
    if not options.class_names:
        require_distinct(names, place_of)
    if options.label_separator is None and not lists:
        _refuse_joined_labels(names, place_of)
    return [labels[key] for key in keys]


def _as_list(cell: object) -> Any:
    """The items of a list as JSON, Python or NumPy print it, or the classes of ImageNet's boxes. Else the cell."""
    if not isinstance(cell, str):
        return cell
    if match := re.fullmatch(r"\[(.*)\]|\{(['\"].*)\}|\((['\"].*)\)", cell, re.DOTALL):
        inner = match[match.lastindex or 0]
        if quoted := re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", inner):
            with suppress(ValueError, SyntaxError):
                return tuple(map(ast.literal_eval, quoted))
        if re.fullmatch(r"[-0-9.,\s]*", inner):
            return tuple(item.removesuffix(".").removesuffix(".0") for item in inner.replace(",", " ").split())
        return tuple(inner.split(","))
    if re.fullmatch(r"(\S*[^\s\d]\S*( \d+){4}\s*)+", cell):
        return tuple(cell.split()[::5])
    return cell


def require_distinct(names: Iterable[str], place_of: Callable[[str], str]) -> None:
    """`dog` beside `Dog` is nearly always a slip. Single letters are not."""
    first_spelling: dict[str, str] = {}
    for name in names:
        if len(name) > 1 and (earlier := first_spelling.setdefault(name.casefold(), name)) != name:
            raise MaekitError(
                f"{place_of(name)}: the class {name!r} is also spelled {earlier!r}. "
                "Use one spelling, or list both in a --source.class_names file."
            )


def _refuse_joined_labels(names: Collection[str], place_of: Callable[[str], str]) -> None:
    """Labels that are joined make more combinations than there are parts, and of different lengths."""
    for separator in "|;, ":
        parts = [parse_labels(name, separator) for name in names]
        distinct = {part for found in parts for part in found}
        if len({len(found) for found in parts}) > 1 and (len(distinct) < len(names) or separator in "|;"):
            example = next(name for name, found in zip(names, parts, strict=True) if len(found) > 1)
            raise MaekitError(
                f"{place_of(example)}: {example!r} may be several labels or one. "
                f"Add --source.label_separator {separator!r} for several, or --source.label_separator none for one."
            )


def find_field(fields: Iterable[str], usual: Sequence[str]) -> str | None:
    """The first of the usual names that is among the fields, whatever its case and spacing."""
    plain = {name.strip().lower().replace(" ", "_"): name for name in fields}
    return next((plain[name] for name in usual if name in plain), None)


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
    require(not source.label_problem, source.label_problem)
    require(
        source.label_counts.labelled,
        f"{source.name} has no labels. Use one folder per class, a label table, or --source.label_field.",
    )
    if source.label_counts.labelled == source.count:
        return source
    return source.select(np.array([bool(labels) for labels in source.labels()]))
