"""A folder of images, or a table of them, as splits of loose files."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from maekit.common.errors import MaekitError, require
from maekit.data.sources.classes import folder_labels
from maekit.data.sources.files import Files, files_source
from maekit.data.sources.listing import Listing
from maekit.data.sources.matching import ImageFinder
from maekit.data.sources.options import FOLDERS, SourceOptions
from maekit.data.sources.source import Dataset, Labels, Source
from maekit.data.sources.splits import find_splits, folder_of, split_in
from maekit.data.sources.table_file import NotATable
from maekit.data.sources.table_search import choose_tables, find_tables, merged_labels
from maekit.data.sources.tables import Table, open_table


def open_image(path: Path) -> Dataset:
    source = partial(files_source, str(path), Files(Path(), [str(path)], [()]))
    return Dataset({"train": source}, {"train": 1}, files=[path])


def open_listed_images(file: Path, options: SourceOptions) -> Dataset:
    """Only the images that a table names."""
    table = open_table(file, ImageFinder(file.parent, cache(partial(Listing, file.parent))), options)
    paths = sorted(table.labels)  # the rows' order changes nothing
    return _Images(str(file), file.parent, options, [table]).dataset(paths, table.passed_over)


def open_folder(listing: Listing, options: SourceOptions, archive_folders: Sequence[str] = ()) -> Dataset:
    """`archive_folders` hold the tars of other splits, and count only in finding the splits."""
    tables, errors = find_tables(listing, options)
    for table in tables:
        if options.splits and not table.splits and (split := split_in(table.file.stem)):
            table.split_of_name = split
    paths = listing.images
    own = [table for table in tables if table.preferred and table.file.is_relative_to(listing.root)]
    if own:  # they may also list files that are missing, or that lie elsewhere
        paths = sorted(set(paths).union(*(table.labels for table in own)))
    used = {str(table.file.relative_to(listing.root)) for table in tables if table.file.is_relative_to(listing.root)}
    passed_over = [*listing.passed_over(used), *(note for table in tables for note in table.passed_over)]
    return _Images(str(listing.root), listing.root, options, tables, errors).dataset(
        paths, passed_over, archive_folders
    )


@dataclass
class _Images:
    name: str
    root: Path
    options: SourceOptions
    tables: list[Table]
    errors: list[MaekitError] = field(default_factory=list)  # each stops only a command that needs labels
    layout: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # as `find_splits` gives it

    def dataset(self, paths: list[str], passed_over: Sequence[str], archive_folders: Sequence[str] = ()) -> Dataset:
        by_split: Mapping[str, list[str]] = {"train": paths}
        try:
            if self.options.splits:
                self.layout = find_splits(Counter(map(folder_of, paths)) + Counter(archive_folders), self.name)
                by_split = self._by_split(paths)
        except MaekitError as error:
            self.errors.append(error)
        names = {split: f"{self.name}:{split}" if len(by_split) > 1 else self.name for split in by_split}
        splits = {split: partial(self._source, names[split], paths) for split, paths in by_split.items()}
        counts = {split: len(paths) for split, paths in by_split.items()}
        return Dataset(dict(splits), counts, passed_over, [table.file for table in self.tables])

    def _by_split(self, paths: list[str]) -> Mapping[str, list[str]]:
        """A table's split column, or else its name as in `val.csv`, beats the folders."""
        stated: dict[str, str] = {}
        names_tell = any(table.split_of_name not in ("", "train") for table in self.tables)
        for table in self.tables:
            by_name = dict.fromkeys(table.labels, table.split_of_name) if names_tell and table.split_of_name else {}
            for path, split in (table.splits or by_name).items():
                if stated.setdefault(path, split) != split:
                    raise MaekitError(
                        f"{table.file} puts {path!r} in the split {split}, and another table in {stated[path]}. "
                        "Remove one of the rows, or choose a table with --source.labels."
                    )
        if not stated and not self.layout:
            return {"train": paths}
        unlisted = "unlabeled" if "train" in stated.values() else "train"
        by_split = defaultdict(list)
        for path in paths:
            by_split[stated.get(path) or self.layout.get(folder_of(path), (unlisted,))[0]].append(path)
        return by_split

    def _source(self, name: str, paths: list[str]) -> Source:
        tables = [table for table in self.tables if not table.labels.keys().isdisjoint(paths)]
        try:
            labels, labelling = self._labels(name, paths, tables)
            origin, problem = " and ".join(table.label_origin for table in labelling) or "folder names", ""
        except MaekitError as error:
            labels, labelling, origin, problem = [()] * len(paths), [], "", str(error)
        group_of = {path: group for table in tables for path, group in table.groups.items()}
        files = Files(self.root, paths, labels, [group_of.get(path, "") for path in paths] if group_of else None)
        source = files_source(name, files, tables[0].folder if labelling and len(tables) == 1 else "")
        return replace(source, label_origin=origin, label_problem=problem, has_fields=bool(tables))

    def _labels(self, name: str, paths: list[str], tables: list[Table]) -> tuple[list[Labels], list[Table]]:
        """The labels, and the tables that gave them."""
        for error in self.errors:
            require(isinstance(error, NotATable), str(error))
        folder_error = None
        by_folder: dict[str, Labels] = {}
        if not any(table.preferred and table.has_labels for table in tables) or self.options.labels == FOLDERS:
            try:
                by_folder = folder_labels(Counter(map(folder_of, paths)), self.layout, name, self.options)
            except MaekitError as error:
                folder_error = error
        if self.options.labels != FOLDERS and (chosen := choose_tables(tables, paths, by_folder)):
            return merged_labels(chosen, paths), chosen
        if error_of_either := folder_error or (not any(by_folder.values()) and next(iter(self.errors), None)):
            raise error_of_either
        return [by_folder[folder_of(path)] for path in paths], []
