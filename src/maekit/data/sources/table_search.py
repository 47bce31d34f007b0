"""Which of the tables in a folder give its labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from maekit.common.errors import MaekitError, abridged, require
from maekit.common.outputs import is_predictions
from maekit.data.sources.listing import Listing
from maekit.data.sources.matching import ImageFinder
from maekit.data.sources.options import FOLDERS, SourceOptions
from maekit.data.sources.source import Labels
from maekit.data.sources.splits import folder_of, split_in, words
from maekit.data.sources.table_file import TABLE_EXTENSIONS, NotATable
from maekit.data.sources.tables import Table, open_table

_USUAL_NAMES = ("metadata", "labels")
_GUESSES = {"submission", "submissions", "prediction", "predictions", "pred", "preds"}  # as words of a file's name
_MAX_TABLES = 20  # on one level of folders; more are notes on single images or classes
_MOST = 0.9  # of a split's images


def find_tables(listing: Listing, options: SourceOptions) -> tuple[list[Table], list[MaekitError]]:
    """The tables that name some of the images, and what is wrong with any that should."""
    finder = ImageFinder(listing.root, lambda: listing)
    if options.labels not in (None, FOLDERS):
        named = Path(options.labels or "").expanduser()
        file = named if named.exists() else listing.root / named
        require(file.is_file(), f"--source.labels takes a table or `{FOLDERS}`, and {named} does not exist.")
        return _open_all([file], finder, options, preferred=True)

    paths = listing.with_extension(*TABLE_EXTENSIONS)
    per_level = Counter((path.count("/"), Path(path).suffix) for path in paths)
    paths = [path for path in paths if per_level[path.count("/"), Path(path).suffix] <= _MAX_TABLES]
    paths = [path for path in paths if not _GUESSES & set(words(Path(path).stem))]
    paths = [path for path in paths if not is_predictions(listing.root / path)]
    usual = [path for path in paths if _is_usual(path)]
    tables, errors = _open_all([listing.root / path for path in usual], finder, options, preferred=True)
    if not any(table.has_labels for table in tables):
        others = [listing.root / path for path in paths if path not in usual]
        more_tables, more_errors = _open_all(others, finder, options, preferred=False)
        tables, errors = tables + more_tables, errors + more_errors
    return tables, errors


def _is_usual(path: str) -> bool:
    """As `labels.csv` or `train/metadata.jsonl`."""
    folders = path.split("/")[:-1]
    return Path(path).stem.lower() in _USUAL_NAMES and not path.endswith(".txt") and all(map(split_in, folders))


def _open_all(
    files: Sequence[Path], finder: ImageFinder, options: SourceOptions, preferred: bool
) -> tuple[list[Table], list[MaekitError]]:
    tables, errors = [], list[MaekitError]()
    for file in files:
        try:
            tables.append(open_table(file, finder, options, preferred))
        except MaekitError as error:
            if (preferred or not isinstance(error, NotATable)) and options.labels != FOLDERS:
                errors.append(error if preferred else MaekitError(f"{error} Or add --source.labels {FOLDERS}."))
    return tables, errors


def choose_tables(tables: Sequence[Table], paths: Sequence[str], by_folder: Mapping[str, Labels]) -> list[Table]:
    """The tables that label one split, or none if its folders do. Where the two disagree, the user must choose."""
    tables = [table for table in tables if table.has_labels]
    if any(table.preferred for table in tables) or len(set(by_folder.values()) - {()}) < 2:
        return tables
    chosen = []
    for table in tables:
        pairs = Counter((by_folder[folder_of(path)], table.labels[path]) for path in paths if path in table.labels)
        folders, classes = map(set, zip(*pairs, strict=True))
        if len(folders) == 1:  # the folder may hold all the data, or be one class with notes on its images
            folders_are_classes = pairs.total() < _MOST * len(paths)
            agree = len(classes) == 1 or not table.has_header
        else:
            one_for_each_image = 2 * len(folders) > pairs.total() and len(folders) > len(classes)
            folders_are_classes = not one_for_each_image or bool(table.label_problem)
            agree = len(pairs) == len(folders) == len(classes)
        if not folders_are_classes:
            chosen.append(table)
        elif not agree:
            names = sorted(name for labels in set(by_folder.values()) for name in labels)
            raise MaekitError(
                f"The classes may be the folders {abridged(names, 3)}, or be in {table.file}. "
                f"Choose with --source.labels {FOLDERS} or --source.labels {table.file}."
            )
    return chosen


def merged_labels(tables: Sequence[Table], paths: Sequence[str]) -> list[Labels]:
    """An image that no table lists is unlabelled."""
    for table in tables:
        require(not table.label_problem, table.label_problem)
    labels = [tables[0].labels.get(path, ()) for path in paths]
    for table in tables[1:]:
        for index, path in enumerate(paths):
            found = table.labels.get(path, ())
            if found and labels[index] and set(found) != set(labels[index]):
                raise MaekitError(
                    f"{abridged(str(each.file) for each in tables if each.labels.get(path))} give {path!r} different "
                    "labels. Choose one table with --source.labels."
                )
            labels[index] = labels[index] or found
    return labels
