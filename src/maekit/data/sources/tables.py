"""Label tables: CSV, TSV and JSON Lines, as people save them."""

import csv
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from maekit.common.errors import MaekitError, abridged, require
from maekit.common.files import read_text
from maekit.data.sources.folders import files_source, find_files
from maekit.data.sources.labels import LABEL_FIELDS, find_field, parse_labels
from maekit.data.sources.source import Labels, SourceOptions, Splits
from maekit.data.sources.splits import folders_by_split, split_name

TABLE_EXTENSIONS = frozenset(["csv", "tsv", "jsonl", "ndjson"])
TABLES_BESIDE_IMAGES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "labels.csv", "labels.tsv", "labels.jsonl")
_PATH_FIELDS = ("file_name", "filename", "path", "file", "filepath", "file_path", "image", "image_path", "image_name")
_FORMULA_START = r"[=+\-@\t\r]"

Row = tuple[int, dict[str, Any]]  # with its line number


def as_text_cell(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula. `open_table` takes it off again."""
    return f"'{text}" if re.match(f"'*{_FORMULA_START}", text) and not re.fullmatch(r"-[0-9.]+", text) else text


def _from_text_cell(text: str) -> str:
    return text[1:] if re.match(f"'+{_FORMULA_START}", text) else text


def open_table(table: Path, options: SourceOptions, *, whole_folder: bool = False) -> Splits:
    """Splits come from a `split` column, or from folders such as `train/` and `val/` at the start of the paths.

    With `whole_folder`, images beside the table that it does not list are kept as unlabelled.
    """
    text = read_text(table)
    is_json = table.suffix.lower() in (".jsonl", ".ndjson")
    rows = list(_json_rows(text, table) if is_json else _delimited_rows(text, table, options))
    require(rows, f"{table} lists no images.")
    fields = dict.fromkeys(name for _, row in rows for name in row)
    path_field = find_field(fields, options.image_field, _PATH_FIELDS, "--source.image_field", str(table))
    label_field = find_field(fields, options.label_field, LABEL_FIELDS, "--source.label_field", str(table))
    require(path_field, f"{table} has no file_name column, only {abridged(fields)}. Name it with --source.image_field.")

    split_field = find_field(fields, None, ("split",), "", "")

    labels: dict[str, Labels] = {}
    stated_splits = {}
    for line, row in rows:
        path = str(row.get(path_field or "") or "").strip().replace("\\", "/")
        require(path, f"{table}, line {line}: the {path_field} cell is empty.")
        path, names = os.path.normpath(path), parse_labels(row.get(label_field or ""), options.label_separator)
        require("\n" not in "".join((path, *names)), f"{table}, line {line}: a line break, or a quote never closed.")
        stated_splits[path] = split_name(str(row.get(split_field or "") or "train").strip())
        earlier = labels.setdefault(path, names)
        require(
            earlier == names or options.label_separator,
            f"{table}, line {line}: {path!r} is listed again with another label. Remove one of the rows, "
            "or set --source.label_separator if images have several labels.",
        )
        labels[path] = tuple(dict.fromkeys(earlier + names))
    require(
        any((table.parent / path).is_file() for path in labels),
        f"None of the files in {table} exists, such as {next(iter(labels))!r}. Paths are relative to the table.",
    )
    _drop_float_tails(labels)
    if whole_folder:
        listed = {os.path.abspath(table.parent / path) for path in labels}
        labels |= {path: () for path in find_files(table.parent) if os.path.abspath(table.parent / path) not in listed}
    by_split = _by_split(sorted(labels), stated_splits if split_field else None)  # the rows' order changes nothing
    return {
        split: partial(
            files_source,
            f"{table}:{split}" if len(by_split) > 1 else str(table),
            table.parent,
            paths,
            [labels[path] for path in paths],
            has_fields=True,
        )
        for split, paths in by_split.items()
    }


def _by_split(paths: list[str], stated: dict[str, str] | None) -> dict[str, list[str]]:
    firsts = [path.split("/", 2) for path in paths if "/" in path]
    folders = folders_by_split({parts[0] for parts in firsts}, {parts[0] for parts in firsts if len(parts) > 2})
    of_folder, by_split = {folder: split for split, folder in folders.items()}, defaultdict(list)
    for path in paths:
        split = of_folder.get(path.partition("/")[0], "train") if stated is None else stated.get(path, "unlabeled")
        by_split[split].append(path)
    return by_split


def _drop_float_tails(labels: dict[str, Labels]) -> None:
    """A column of class indices with a blank in it comes out of pandas as `3.0`."""
    if all(re.fullmatch(r"[0-9]+\.0", name) for names in labels.values() for name in names):
        labels.update({path: tuple(name.removesuffix(".0") for name in names) for path, names in labels.items()})


def _json_rows(text: str, table: Path) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield number, dict(json.loads(line).items())
            except (ValueError, AttributeError):
                raise MaekitError(f"{table}, line {number}: expected one JSON object per line.") from None


def _delimited_rows(text: str, table: Path, options: SourceOptions) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    header_line, delimiter = _find_header(lines, table, options)
    # An unclosed quote would swallow the rest of the file, and with it the empty line that is added here.
    reader = csv.reader([*lines[header_line:], "\n", "\n"], delimiter=delimiter, skipinitialspace=True)
    header, line = [name.strip() for name in next(reader)], header_line + 2
    cells = header
    with suppress(csv.Error):  # a cell past the reader's limit
        for cells in reader:
            texts = [_from_text_cell(cell.strip()) for cell in cells]
            require(
                not any(texts[len(header) :]),
                f"{table}, line {line}: more cells than the header has. Quote text that has {delimiter!r} in it.",
            )
            if any(texts) and texts != header:
                yield line, dict(zip(header, texts, strict=False))
            line = header_line + reader.line_num + 1
    require(not cells and reader.line_num > len(lines) - header_line, f"{table}: a quote is never closed.")


def _find_header(lines: list[str], table: Path, options: SourceOptions) -> tuple[int, str]:
    """The header is the first line that some delimiter splits into cells of which one names the files."""
    names = [options.image_field.lower().replace(" ", "_")] if options.image_field else _PATH_FIELDS
    for number, line in enumerate(lines[:20]):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if find_field(cells, None, names, "", ""):
                return number, delimiter
    raise MaekitError(
        f"{table} has no header with a {options.image_field or 'file_name'} column. "
        "Start it with `file_name,label`, or name the column with --source.image_field."
    )
