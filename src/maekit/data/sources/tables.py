"""What a label table says about each image that it names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from maekit.common.errors import MaekitError, abridged, require
from maekit.data.images.files import IMAGE_EXTENSIONS, extension
from maekit.data.sources.columns import Columns
from maekit.data.sources.matching import ImageFinder, as_path
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Labels
from maekit.data.sources.splits import split_in, words
from maekit.data.sources.table_file import NotATable, read_table

_SAMPLED_ROWS = 100
_ID_WORDS = {"id", "image", "img", "file", "filename", "name", "photo", "picture"}


@dataclass
class Table:
    """Images are known by their paths from the finder's root."""

    file: Path
    folder: str  # the file's, from that root
    labels: dict[str, Labels]  # every listed image, with or without a label
    preferred: bool  # named by the user, or with a usual name such as `labels.csv`
    has_header: bool
    label_origin: str = ""  # blank if it has no label column
    label_problem: str = ""
    split_of_name: str = ""
    splits: dict[str, str] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)

    @property
    def has_labels(self) -> bool:
        return bool(self.label_origin or self.label_problem)


def open_table(file: Path, finder: ImageFinder, options: SourceOptions, preferred: bool = True) -> Table:
    def names_image(cell: str) -> bool:
        path = as_path(cell)
        return _is_image(file.parent, path) or bool(finder.matches(path)[0])

    columns, path_column = read_table(file, options.image_field, names_image)
    are_numbers = all(str(cell).isdecimal() for cell in columns.cells[path_column])
    if are_numbers and not preferred and not _ID_WORDS & set(words(path_column)):  # as the epochs of a log
        raise NotATable(f"The numbers in {file} may count anything.")
    found = _find_images(columns, path_column, file, finder)
    rows = [row for row, path in enumerate(found) if path]
    paths = list(filter(None, found))
    folder = os.path.relpath(file.parent, finder.root)
    table = Table(file, "" if folder == "." else f"{folder}/", dict.fromkeys(paths, ()), preferred, columns.has_header)
    if len(rows) < len(found):
        first = found.index(None)
        example = f"{columns.place(first)}: {columns.cells[path_column][first]!r}"
        table.passed_over.append(f"{len(found) - len(rows):,} row(s) that name no image, such as {example}")
        columns = columns.select(rows)

    split_column = columns.split_column([path_column, options.label_field])
    if split_column and options.splits:
        for row, (path, split) in enumerate(zip(paths, columns.splits(split_column), strict=True)):
            if table.splits.setdefault(path, split) != split:
                raise MaekitError(f"{columns.place(row)}: {path!r} is listed again in another split. Remove one row.")
    try:
        if groups := columns.groups(options):
            table.groups = dict(zip(paths, groups, strict=True))
        if column := columns.labels(options, [path_column, split_column]):
            table.labels = _by_image(paths, column.labels, columns, options)
            table.label_origin = column.origin
    except MaekitError as error:
        table.label_problem = str(error)
    return table


def _is_image(folder: Path, path: str) -> bool:
    return extension(path) in IMAGE_EXTENSIONS and os.path.isfile(os.path.join(folder, path))


def _find_images(columns: Columns, path_column: str, file: Path, finder: ImageFinder) -> list[str | None]:
    """Each row's image. Paths are taken as they stand if most exist, so a missing file never gets another's place."""
    cells = ["" if cell is None else as_path(cell) for cell in columns.cells[path_column]]
    if not cells:
        raise NotATable(f"{file} lists no images.")
    for row, cell in enumerate(cells):
        if "\n" in cell:
            raise MaekitError(f"{columns.place(row)}: a line break, or a quote never closed.")
    sample = cells[:: len(cells) // _SAMPLED_ROWS + 1]
    if 2 * sum(os.path.isfile(os.path.join(file.parent, cell)) for cell in sample) >= len(sample):
        return _as_they_stand(cells, file.parent, finder.root)
    found = _by_ending(cells, columns, split_in(file.stem), finder)
    if not any(found):
        raise NotATable(
            f"None of the files in {file} exists, such as {cells[0]!r}. If the images lie elsewhere, name their folder "
            f"as the data, and add --source.labels {file}."
        )
    return found


def _as_they_stand(cells: Sequence[str], folder: Path, root: Path) -> list[str | None]:
    """A missing image stays, to be named when it is read. A row such as `Total` goes."""
    base, inside = os.path.abspath(folder), os.path.join(os.path.abspath(root), "")
    in_root = os.path.join(base, "") == inside
    found: list[str | None] = []
    for cell in cells:
        if extension(cell) not in IMAGE_EXTENSIONS and not os.path.isfile(os.path.join(base, cell)):
            found.append(None)
        elif in_root and not cell.startswith(("/", "..")):
            found.append(cell)
        else:
            found.append(os.path.normpath(os.path.join(base, cell)).removeprefix(inside))
    return found


def _by_ending(cells: Sequence[str], columns: Columns, split: str | None, finder: ImageFinder) -> list[str | None]:
    """Of images that match alike, `train.csv` means the one in a folder with `train` in its name."""
    found: list[tuple[str | None, int]] = []
    best_depth: dict[str | None, int] = {}
    for row, cell in enumerate(cells):
        paths, depth = finder.matches(cell)
        if len(paths) > 1:
            paths = [path for path in paths if split and split_in(path.rpartition("/")[0]) == split] or paths
            if len(paths) > 1 and depth == cell.count("/"):  # else the cell names a folder that is not there
                raise MaekitError(
                    f"{columns.place(row)}: {cell!r} may be {abridged(paths, 2)}. "
                    f"Name the right folder as the data, and add --source.labels {columns.name}."
                )
        path = paths[0] if len(paths) == 1 else None
        found.append((path, depth))
        best_depth[path] = max(depth, best_depth.get(path, 0))
    # The row `cat/1.jpg` of a missing file also ends like `dog/1.jpg`, which has a row of its own.
    return [path if depth == best_depth[path] else None for path, depth in found]


def _by_image(
    paths: Sequence[str], labels: Sequence[Labels], columns: Columns, options: SourceOptions
) -> dict[str, Labels]:
    by_image: dict[str, Labels] = {}
    for row, (path, names) in enumerate(zip(paths, labels, strict=True)):
        earlier = by_image.setdefault(path, names)
        if earlier != names:
            require(
                options.separator,
                f"{columns.place(row)}: {path!r} is listed again with another label. Remove one of the rows, "
                "or set --source.label_separator if images have several labels.",
            )
            by_image[path] = tuple(dict.fromkeys(earlier + names))
    return by_image
