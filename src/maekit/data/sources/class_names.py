"""Readable names for labels that are indices or ids, from the file of `--source.class_names`."""

import csv
import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from maekit.common.errors import MaekitError, abridged, require
from maekit.common.files import digest, read_text
from maekit.data.sources.labels import parse_labels
from maekit.data.sources.source import Labels, Relabelled, Source
from maekit.data.sources.splits import words

_HEADER_WORDS = {"class", "classes", "label", "labels", "name", "names", "category", "categories", "classname"}


def with_class_names(source: Source, file: Path) -> Source:
    """A file of ids and names may list more than the data has. All the names of a plain list are classes."""
    labels = [name for name, count in source.label_counts.classes.items() if count]
    text = read_text(file)
    pairs = _json_pairs(text, file) if file.suffix.lower() == ".json" else _pairs(text.splitlines(), labels)
    if pairs is None:
        classes = _plain_list(text.rstrip().splitlines(), labels, file)
        names = {name: name for name in classes} | {str(index): name for index, name in enumerate(classes)}
    else:
        used = {key: name for key, name in pairs.items() if key in source.label_counts.classes}
        uses = Counter(used.values())  # ImageNet has two classes called `crane`
        names = {key: f"{name} ({key})" if uses[name] > 1 else name for key, name in used.items()}
        classes = list(names.values())
    unknown = [label for label in labels if label not in names]
    require(not unknown, f"The label {abridged(unknown)} of {source.name} has no line in {file}.")
    return replace(
        source,
        shards=[Relabelled(shard, partial(_renamed, names)) for shard in source.shards],
        fingerprint=digest(source.fingerprint, classes),
        known_classes=classes,
        known_counts=None,
        label_origin=f"{source.label_origin}, named by {file}",
    )


def _renamed(names: Mapping[str, str], path: str, labels: Labels) -> Labels:
    return tuple(names[label] for label in labels)


def _pairs(lines: list[str], labels: Collection[str]) -> dict[str, str] | None:
    """Each line's id and name, if some delimiter makes the first cells the data's labels."""
    for delimiter in "\t;,: ":
        rows = [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if len(row) > 1]
        joint = ", " if delimiter == "," else delimiter
        pairs = {key.strip(): "".join(parse_labels(joint.join(rest))) for key, *rest in rows}
        if 2 * len(rows) > len(lines) and 2 * sum(label in pairs for label in labels) > len(labels):
            return pairs
    return None


def _json_pairs(text: str, file: Path) -> dict[str, str]:
    """A list of names, or an object from id to name. Keras's file has [synset, name] for each index."""
    try:
        stored = json.loads(text)
        items = list(enumerate(stored) if isinstance(stored, list) else stored.items())
        synsets = {str(name[0]): str(name[-1]) for _, name in items if isinstance(name, list)}
        return {str(key): str(name[-1] if isinstance(name, list) else name) for key, name in items} | synsets
    except (ValueError, AttributeError, IndexError):
        raise MaekitError(f"{file} must hold a JSON list of names, or an object from each id to its name.") from None


def _plain_list(lines: list[str], labels: Collection[str], file: Path) -> list[str]:
    names = [name for line in lines for name in parse_labels(line)]
    require(len(set(names)) == len(lines), f"{file} must hold one class name per line, with no blanks or repeats.")
    needs_every_line = str(len(names) - 1) in labels or names[0] in labels if names else True
    is_header = not needs_every_line and words(names[0]) and set(words(names[0])) <= _HEADER_WORDS
    return names[1:] if is_header else names
