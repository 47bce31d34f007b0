"""Hugging Face data sets: Hub ids, Parquet files and `save_to_disk` folders. Image bytes are never re-encoded."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np

from maekit.common.errors import MaekitError, UnreadableImage, abridged, first_line, require
from maekit.common.files import digest
from maekit.data.images.files import check_bytes
from maekit.data.sources.columns import Columns, LabelColumn
from maekit.data.sources.labels import LABEL_FIELDS, find_field, parse_label_column, parse_labels
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Contents, Dataset, Labels, Shard, Source
from maekit.data.sources.splits import files_by_split, split_in, usual_names

_IMAGE_FIELDS = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")


class Rows(Shard):
    """A memory-mapped Arrow table."""

    def __init__(
        self, table: Any, image_field: str, paths: Sequence[str], labels: Sequence[Labels], groups: Sequence[str] | None
    ) -> None:
        self.table = table
        self.image_field = image_field
        self.paths = paths
        self.labels = labels
        self.groups = groups
        self.count = len(paths)

    def open(self) -> Contents:
        return Contents(self.paths, self.labels, self._read, groups=self.groups)

    def _read(self, index: int) -> bytes:
        cell = self.table.fast_slice(index, 1).column(self.image_field)[0].as_py() or {}
        data = cell if isinstance(cell, bytes) else cell.get("bytes")
        if data is not None:
            check_bytes(len(data))
            return data
        file = Path(cell.get("path") or "")  # a row may hold only the name of a file
        if not file.is_file():
            raise UnreadableImage("the row holds no image, and names no file that exists")
        check_bytes(file.stat().st_size)
        return file.read_bytes()


def open_saved(folder: Path, options: SourceOptions) -> Dataset:
    return _splits(str(folder), _load(str(folder), lambda datasets: datasets.load_from_disk(str(folder))), options)


def open_parquet(name: str, folder: Path, paths: Sequence[str], options: SourceOptions) -> Dataset:
    """Files named or filed as `train` and `validation` are splits, as on the Hub."""
    by_split = files_by_split(paths) if len(paths) > 1 else {"train": [0]}
    files = {split: [escape(str(folder / paths[index])) for index in indices] for split, indices in by_split.items()}
    # Not `load_dataset`, which reports each use to a server.
    loaded = _load(name, lambda datasets: {split: datasets.Dataset.from_parquet(files[split]) for split in files})
    return replace(_splits(name, loaded, options), files=[folder / path for path in paths])


def open_loaded(name: str, loaded: Any, options: SourceOptions) -> Dataset:
    """A `Dataset` or `DatasetDict`. One that was shuffled or selected from holds only indices into another."""
    parts = dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
    require(all(hasattr(part, "data") for part in parts.values()), f"{name} streams. Load it without streaming.")
    flat = {
        split: part if part._indices is None else part.with_format().flatten_indices() for split, part in parts.items()
    }
    return _splits(name, flat, options)


def open_hub_dataset(name: str, options: SourceOptions) -> Dataset:
    """`name` is `owner/data`, or `owner/data/subset`."""
    owner, repository, *subset = name.split("/")
    return _splits(name, _load(name, lambda datasets: datasets.load_dataset(f"{owner}/{repository}", *subset)), options)


def _load(name: str, read: Callable[[Any], Any]) -> Any:
    import datasets  # slow to import

    try:
        return read(datasets)
    except Exception as error:  # the library has no common base for its failures
        if "gated" in str(error):
            raise MaekitError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
        if subsets := re.search(r"available configs: \[(.*)\]", str(error)):
            raise MaekitError(f"{name} has the subsets {subsets[1]}. Name one, as {name}/SUBSET.") from None
        problem = "cannot be read" if Path(name).exists() else "is neither a path that exists nor a Hub data set"
        raise MaekitError(f"{name} {problem}: {first_line(error.__cause__ or error)}") from None


def _splits(name: str, loaded: Any, options: SourceOptions) -> Dataset:
    import datasets

    parts = dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
    if len(parts) > 1 and not options.splits:
        parts = {"train": datasets.concatenate_datasets(list(parts.values()))}
    if len(parts) == 1 and options.splits:
        [(split, part)] = parts.items()
        columns = _columns(name, part, lambda field: find_field([field], ["split"]) or split_in(field))
        if (column := columns.split_column([options.label_field])) and len(set(stated := columns.splits(column))) > 1:
            whole = cache(partial(_source, name, str(split), part, options))
            return Dataset(
                {split: partial(rows_of, whole, stated, split) for split in Counter(stated)}, Counter(stated)
            )
    usual = usual_names(list(map(str, parts)))
    names = {split: f"{name}:{split}" if len(parts) > 1 else name for split in parts}
    return Dataset(
        {usual[str(split)]: partial(_source, names[split], str(split), parts[split], options) for split in parts},
        {usual[str(split)]: len(parts[split]) for split in parts},
    )


def rows_of(whole: Callable[[], Source], stated: list[str], split: str) -> Source:
    return replace(whole().select(np.array(stated) == split), name=f"{whole().name}:{split}")


def _columns(name: str, dataset: Any, wanted: Callable[[str], object]) -> Columns:
    """Only the wanted columns are read into memory."""
    return Columns(name, {field: dataset.data.column(field).to_pylist() for field in dataset.features if wanted(field)})


def _source(name: str, split: str, dataset: Any, options: SourceOptions) -> Source:
    import pyarrow as pa
    import pyarrow.compute as pc

    table = dataset.data
    image_field = _field_of_kind(name, dataset, options.image_field, _IMAGE_FIELDS, "image_field", "Image")
    if image_field is None:
        raise MaekitError(
            f"Which column of {name} holds the images: {abridged(dataset.features)}? Set --source.image_field."
        )
    images = table.column(image_field)
    paths = [None] * len(table)
    if pa.types.is_struct(images.type):
        paths = pc.struct_field(images, "path").to_pylist()
        images = pc.struct_field(images, "bytes")
    require(
        pa.types.is_binary(images.type) or pa.types.is_large_binary(images.type) or pa.types.is_null(images.type),
        f"The column {image_field!r} of {name} holds {images.type}, not images. Set --source.image_field.",
    )
    names: list[Any] = paths
    if len(set(paths) - {None}) < len(table):  # rows need names that tell them apart
        names = [f"{split}/{row}/{path or ''}".rstrip("/") for row, path in enumerate(paths)]

    column, classes, groups, problem = None, list[str](), None, ""
    try:
        column, classes = _labels(name, dataset, options)
        groups = _columns(name, dataset, lambda field: field == options.group_field).groups(options)
    except MaekitError as error:
        problem = str(error)
    labels = column.labels if column else [()] * len(table)
    sizes = [] if pa.types.is_null(images.type) else pc.binary_length(images).to_pylist()
    return Source(
        name,
        [Rows(table, image_field, names, labels, groups)],
        digest(names, labels, sizes),
        digest([Path(file["filename"]).stat().st_mtime_ns for file in dataset.cache_files] or dataset._fingerprint),
        known_classes=classes,
        label_origin=column.origin if column else "",
        label_problem=problem,
        has_fields=True,
    )


def _field_of_kind(
    name: str, dataset: Any, asked: str | None, usual: Sequence[str], flag: str, kind: str
) -> str | None:
    """The column that was asked for, or one with a usual name, or else the only one of that kind of feature."""
    typed = [
        field
        for field, feature in dataset.features.items()
        if type(getattr(feature, "feature", feature)).__name__ == kind
    ]
    return Columns(name, dataset.features).find(asked, usual, flag) or (typed[0] if len(typed) == 1 else None)


def _labels(name: str, dataset: Any, options: SourceOptions) -> tuple[LabelColumn | None, list[str]]:
    """Also the classes that the data set states."""
    several = options.label_field and "," in options.label_field
    field = (
        None
        if several
        else _field_of_kind(name, dataset, options.label_field, LABEL_FIELDS, "label_field", "ClassLabel")
    )
    if field is None:  # there may be columns of zeros and ones
        numbers = [
            key for key, feature in dataset.features.items() if re.match("bool|u?int", getattr(feature, "dtype", ""))
        ]
        columns = _columns(name, dataset, lambda key: key in numbers and set(dataset.unique(key)) <= {0, 1, None})
        column = columns.labels(options, [columns.split_column([])]) if len(columns.cells) > 1 or several else None
        return column, []

    feature = dataset.features[field]
    stated = getattr(getattr(feature, "feature", feature), "names", [])
    cells = dataset.data.column(field).to_pylist()
    origin = f"the column {field!r}"
    if not stated:
        return LabelColumn(parse_label_column(cells, options, Columns(name, {}).place), origin), []
    classes = [(parse_labels(entry) or (str(index),))[0] for index, entry in enumerate(stated)]  # a name may be blank
    rows = [cell if isinstance(cell, list) else [cell] for cell in cells]
    if len(classes) > 1 and all(len(row) == len(classes) and set(row) <= {0, 1} for row in rows):  # multi-hot
        rows = [[index for index, is_set in enumerate(row) if is_set] for row in rows]
    labels = [parse_labels([classes[index] for index in row if index is not None and index >= 0]) for row in rows]
    return LabelColumn(labels, origin), list(dict.fromkeys(classes))
