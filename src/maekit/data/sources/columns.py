"""Which columns of a table or a Hub data set hold the labels, the split and the group."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maekit.common.errors import MaekitError, abridged, require
from maekit.data.sources.labels import LABEL_FIELDS, find_field, parse_label_column, parse_labels
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Labels
from maekit.data.sources.splits import split_in, split_name, words

_TRUTH = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
_TRUTH |= {"": False, "none": False}
_NEVER_LABELS = {"text", "caption", "description", "prompt", "width", "height", "size", "date", "url", "fold", "id"}
_SPLIT_SAMPLE = 1000


@dataclass(frozen=True)
class LabelColumn:
    labels: list[Labels]  # by row
    origin: str


@dataclass(frozen=True)
class Columns:
    """A table by its columns, all of one length."""

    name: str
    cells: Mapping[str, Sequence[Any]]
    lines: Sequence[int] | None = None  # each row's line in the file
    has_header: bool = True

    def place(self, row: int) -> str:
        return f"{self.name}, line {self.lines[row]}" if self.lines else f"{self.name}, row {row}"

    def find(self, asked: str | None, usual: Sequence[str], flag: str) -> str | None:
        """The column that the user named, or else the first with a usual name."""
        if asked is None:
            return find_field(self.cells, usual)
        found = asked if asked in self.cells else find_field(self.cells, [asked.strip().lower().replace(" ", "_")])
        require(found, f"{self.name} has no column {asked!r} for --source.{flag}. It has {abridged(self.cells, 10)}.")
        return found

    def select(self, rows: Sequence[int]) -> "Columns":
        cells = {name: [column[row] for row in rows] for name, column in self.cells.items()}
        return Columns(self.name, cells, self.lines and [self.lines[row] for row in rows], self.has_header)

    def groups(self, options: SourceOptions) -> list[str] | None:
        name = self.find(options.group_field, (), "group_field")
        return None if name is None else ["".join(parse_labels(cell)) for cell in self.cells[name]]

    def split_column(self, taken: Collection[str | None]) -> str | None:
        """One called `split`, one that holds only the names of splits, or a flag such as `is_valid`."""
        if found := find_field(self.cells, ("split",)):
            return found
        for name, cells in self.cells.items():
            if name in taken or find_field([name], LABEL_FIELDS):
                continue
            if _is_split_flag(name) and _is_binary(cells):
                return name
            if all(split_in(str(cell)) for cell in cells[:_SPLIT_SAMPLE] if cell):
                splits = {split_in(cell) for cell in set(map(str, filter(None, cells)))}
                if None not in splits and len(splits) > 1:
                    return name
        return None

    def splits(self, column: str) -> list[str]:
        cells = ["" if cell is None else str(cell).strip() for cell in self.cells[column]]
        if (flagged := split_in(column)) and _is_binary(cells):
            others = "test" if flagged == "train" else "train"
            return [flagged if _TRUTH[cell.lower()] else others for cell in cells]
        names = {cell: split_in(cell) or re.sub(r"[^\w-]", "_", cell) or "train" for cell in set(cells)}
        return [names[cell] for cell in cells]

    def labels(self, options: SourceOptions, taken: Collection[str | None]) -> LabelColumn | None:
        """`taken` are the columns of the images, the split and the group."""
        asked = options.label_field
        if asked and "," in asked and asked not in self.cells:
            return self._one_hot([self.find(name, (), "label_field") or "" for name in asked.split(",")])
        if name := self.find(asked, LABEL_FIELDS, "label_field"):
            return self._one_column(name, options)

        free = [name for name in self.cells if name and name not in taken and name != options.group_field]
        binary = [name for name in free if _is_binary(self.cells[name]) and any(self.cells[name])]
        if not self.has_header and free and len(binary) < len(free):
            return self._one_column(free[0], options)
        readings = [name for name in free if name not in binary and self._may_be_labels(name)]
        readings += [",".join(binary)] if binary else []
        if len(readings) > 1:
            raise MaekitError(
                f"The labels of {self.name} may be in {abridged(readings, 8)}. Choose with --source.label_field."
            )
        if len(binary) > 1:
            return self._one_hot(binary)
        return self._one_column(readings[0], options) if readings else None

    def _may_be_labels(self, name: str) -> bool:
        """Classes recur, as ids, captions and measurements do not."""
        cells = [str(cell) for cell in self.cells[name] if cell not in ("", None)]
        is_other = set(words(name)) & _NEVER_LABELS and not set(words(name)) & set(LABEL_FIELDS)
        return not is_other and 1 < len(set(cells)) <= max(2, 0.8 * len(cells))

    def _one_column(self, name: str, options: SourceOptions) -> LabelColumn:
        labels = parse_label_column(self.cells[name], options, self.place)
        return LabelColumn(labels, f"the column {name!r} of {self.name}")

    def _one_hot(self, names: list[str]) -> LabelColumn:
        others = [name for name in names if not _is_binary(self.cells[name])]
        require(not others, f"In {self.name}, {abridged(others)} must hold only zeros and ones to be a class.")
        classes = [parse_labels(name)[0] for name in names]
        rows = list(zip(*(map(str, self.cells[name]) for name in names), strict=True))
        labels = {
            row: tuple(name for name, cell in zip(classes, row, strict=True) if _TRUTH[cell.lower()])
            for row in set(rows)
        }
        return LabelColumn([labels[row] for row in rows], f"the columns of zeros and ones in {self.name}")


def _is_binary(cells: Sequence[Any]) -> bool:
    return all(str(cell).lower() in _TRUTH for cell in cells)


def _is_split_flag(name: str) -> bool:
    """A column called `train` alone may be a class."""
    return split_name(name) in ("validation", "test") or (words(name)[:1] == ["is"] and split_in(name) is not None)
