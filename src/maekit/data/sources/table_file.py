"""From a CSV, TSV, text or JSON Lines file, as people save them, to columns."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, repeat, zip_longest
from pathlib import Path
from typing import Any

from maekit.common.errors import MaekitError, abridged, require
from maekit.common.files import read_text
from maekit.data.images.files import IMAGE_EXTENSIONS, extension
from maekit.data.sources.columns import Columns
from maekit.data.sources.labels import find_field

TABLE_EXTENSIONS = frozenset(["csv", "tsv", "txt", "jsonl", "ndjson"])
PATH_FIELDS = ("file_name", "filename", "path", "file", "filepath", "file_path", "image", "image_path", "image_name")
_FORMULA_START = r"[=+\-@\t\r]"
_TITLE_LINES, _SAMPLE_LINES = 20, 200
_SPACES = " "  # as a delimiter, any run of them
_PATH_AND_REST = re.compile(rf"\s*(.+?\.(?:{'|'.join(IMAGE_EXTENSIONS)}))\s(.*)", re.IGNORECASE | re.DOTALL)

NamesImage = Callable[[str], bool]


class NotATable(MaekitError):
    """No column of the file names images."""


@dataclass(frozen=True)
class _Shape:
    delimiter: str
    first_line: int  # from 0; any before it are titles
    has_header: bool
    path_column: int


def as_text_cell(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula. Reading a table takes it off again."""
    return f"'{text}" if re.match(f"'*{_FORMULA_START}", text) and not re.fullmatch(r"-[0-9.]+", text) else text


def _from_text_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and re.match(f"'+{_FORMULA_START}", text) else text


def read_table(file: Path, image_field: str | None, names_image: NamesImage) -> tuple[Columns, str]:
    """The columns, and the name of the one that names the images. Without a header they are named 1, 2 and so on."""
    if extension(file.name) in ("jsonl", "ndjson"):
        return _read_json_lines(file, image_field, names_image)
    with file.open(encoding="utf-8-sig", errors="replace") as text:  # so that any other large file is left unread
        sample = [text.readline(2**16) for _ in range(_SAMPLE_LINES)]
    shape = _usual_header(sample, image_field) or _shape_by_images(sample, image_field, names_image, file)
    lines = io.StringIO(read_text(file)).readlines()[shape.first_line :]
    numbers, rows = _rows(lines, shape, file)
    names = rows[0] if shape.has_header else [str(number) for number in range(1, len(rows[0]) + 1)]
    while shape.has_header and not names[-1]:
        names = names[:-1]
    repeated = [name for name, count in Counter(name.lower() for name in names if name).items() if count > 1]
    require(not repeated, f"{file}, line {numbers[0]}: several columns are called {abridged(repeated)}. Rename one.")

    kept = [index for index, row in enumerate(rows) if not shape.has_header or row != rows[0]]  # a header may recur
    for index in kept:
        if len(rows[index]) > len(names) and any(rows[index][len(names) :]):
            raise MaekitError(
                f"{file}, line {numbers[index]}: more cells than the first line has. "
                f"Quote text that has {shape.delimiter!r} in it."
            )
        if shape.delimiter == _SPACES and 1 < len(rows[index]) < len(names):
            raise MaekitError(f"{file}, line {numbers[index]}: fewer cells than the first line has. Use commas.")
    cells = zip_longest(*(rows[index] for index in kept), fillvalue="")
    by_name = dict(zip(names, chain(cells, repeat([""] * len(kept))), strict=False))
    return Columns(str(file), by_name, [numbers[index] for index in kept], shape.has_header), names[shape.path_column]


def _rows(lines: list[str], shape: _Shape, file: Path) -> tuple[list[int], list[list[str]]]:
    """Those that are not blank, with their line numbers."""
    if shape.delimiter == _SPACES:
        found = {
            number: _cells(line, _SPACES) for number, line in enumerate(lines, shape.first_line + 1) if line.strip()
        }
        return list(found), list(found.values())
    # An unclosed quote would swallow the rest of the file, and with it the empty line that is added here.
    reader = csv.reader(chain(lines, "\n\n"), delimiter=shape.delimiter, skipinitialspace=True)
    numbers, rows = [], []
    number, cells = shape.first_line + 1, [""]
    with suppress(csv.Error):  # a cell past the reader's limit
        for cells in reader:
            if any(row := [_from_text_cell(cell.strip()) for cell in cells]):
                numbers.append(number)
                rows.append(row)
            number = shape.first_line + reader.line_num + 1
    require(not cells and reader.line_num > len(lines), f"{file}: a quote is never closed.")
    return numbers, rows


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == _SPACES:  # a file's name may have spaces in it
        return [match[1], *match[2].split()] if (match := _PATH_AND_REST.match(line)) else line.split()
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _usual_header(sample: list[str], image_field: str | None) -> _Shape | None:
    """The first line that some delimiter splits into cells of which one has a file column's name."""
    if image_field and image_field.isdecimal():
        return None
    names = [image_field.strip().lower().replace(" ", "_")] if image_field else PATH_FIELDS
    for number, line in enumerate(sample[:_TITLE_LINES]):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = _cells(line, delimiter)
            if any(extension(cell) in IMAGE_EXTENSIONS for cell in cells):  # a row, whose label may be `image`
                return None
            if found := find_field(cells, names):
                return _Shape(delimiter, number, True, cells.index(found))
    return None


def _shape_by_images(sample: list[str], image_field: str | None, names_image: NamesImage, file: Path) -> _Shape:
    """The delimiter and the column that name the most images. The header is the last line of words before those."""
    scores = {}
    for delimiter in [mark for mark in ",;\t|" if any(mark in line for line in sample)] + [_SPACES]:
        rows = [_cells(line, delimiter) for line in sample]
        for column, sampled in enumerate(zip_longest(*rows, fillvalue="")):
            if image_field in (None, str(column + 1)) or image_field in sampled:
                scores[delimiter, column] = _score(sampled, names_image)
    best = max(scores, key=scores.__getitem__, default=None)
    lines = sum(bool(line.strip()) for line in sample)
    if best is None or 2 * scores[best][0] < max(1, min(lines - 2, _TITLE_LINES)):  # prose may name an image too
        raise NotATable(
            f"No column of {file} names an image in its folder or below, or it is not UTF-8 text. If the images lie "
            f"elsewhere, name their folder as the data, and add --source.labels {file}."
        )
    delimiter, column = best
    rivals = [other + 1 for (mark, other), score in scores.items() if mark == delimiter and score == scores[best]]
    require(
        len(rivals) == 1, f"The columns {abridged(rivals)} of {file} all name images. Choose with --source.image_field."
    )

    rows = [_cells(line, delimiter) for line in sample]
    cells = [row[column] if column < len(row) else "" for row in rows]
    first = next(n for n, cell in enumerate(cells) if extension(cell) in IMAGE_EXTENSIONS or names_image(cell))
    width = min(2, len(rows[first]))
    headers = [n for n in range(first) if re.fullmatch(r"\D+", cells[n]) and sum(map(bool, rows[n])) >= width]
    headers = [n for n in headers if len(rows[n]) >= len(rows[first])]
    return _Shape(delimiter, headers[-1] if headers else first, bool(headers), column)


def _score(cells: Sequence[Any], names_image: NamesImage) -> tuple[int, bool, bool]:
    """How many images a column names. Among equals, file names beat ids, and a row counter comes last."""
    found = [cell for cell in set(map(str, cells)) if cell and names_image(cell)]
    has_extensions = any(extension(cell) in IMAGE_EXTENSIONS for cell in found)
    return len(found), has_extensions, str(cells[0]).lower() not in ("", "index", "unnamed: 0")


def _read_json_lines(file: Path, image_field: str | None, names_image: NamesImage) -> tuple[Columns, str]:
    records = {}
    for number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            if line.strip():
                records[number] = dict(json.loads(line).items())
        except (ValueError, AttributeError):
            kind = MaekitError if records else NotATable
            raise kind(f"{file}, line {number}: expected one JSON object per line.") from None
    names = dict.fromkeys(name for record in records.values() for name in record)
    columns = Columns(
        str(file), {name: [record.get(name) for record in records.values()] for name in names}, list(records)
    )
    if found := columns.find(image_field, PATH_FIELDS, "image_field"):
        return columns, found
    scores = {name: _score(cells[:_SAMPLE_LINES], names_image) for name, cells in columns.cells.items()}
    if not any(count for count, *_ in scores.values()):
        raise NotATable(f"No key of {file} names an image in its folder or below.")
    return columns, max(scores, key=scores.__getitem__)
