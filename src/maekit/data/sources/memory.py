"""Data that a Python caller holds: other libraries' data sets, lists and tables. Their order is kept."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from maekit.common.errors import MaekitError, UnreadableImage, abridged, require
from maekit.common.files import digest
from maekit.data.images.files import checksum
from maekit.data.images.memory import image_bytes, is_one_image, is_path
from maekit.data.shards.location import Location, is_url
from maekit.data.sources import arrow, tars
from maekit.data.sources.columns import Columns
from maekit.data.sources.files import Files, files_source
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Contents, Dataset, Labels, Shard, Source
from maekit.data.sources.table_file import PATH_FIELDS


class Images(Shard):
    def __init__(self, images: Sequence[Any], labels: Sequence[Labels], groups: Sequence[str] | None) -> None:
        self.images = images
        self.labels = labels
        self.groups = groups
        self.count = len(images)

    def open(self) -> Contents:
        paths = [os.fspath(image) if is_path(image) else str(index) for index, image in enumerate(self.images)]
        return Contents(paths, self.labels, self.read, groups=self.groups)

    def read(self, index: int) -> bytes:
        return image_bytes(self.images[index])


def open_object(name: str, held: Any, options: SourceOptions) -> Dataset:
    """Transforms and decoders that the object carries are not used."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(held).__mro__}
    if "datasets" in libraries:
        return arrow.open_loaded(name, held, options)
    if "webdataset" in libraries:
        urls = getattr(held.pipeline[0], "urls", None)
        require(urls, f"{name} has no list of shards. Give their path instead.")
        return tars.open_tars(
            name, [Location(url if is_url(url) else os.path.abspath(url)) for url in urls or ()], options
        )
    columns = Columns(name, _cells(name, held))
    image_column = columns.find(options.image_field, PATH_FIELDS, "image_field")
    if image_column is None:
        raise MaekitError(
            f"Which column of {name} holds the images: {abridged(columns.cells)}? Set source.image_field."
        )
    split_column = columns.split_column([image_column, options.label_field]) if options.splits else None
    whole = cache(partial(_source, columns, image_column, split_column, options))
    if split_column is None:
        return Dataset({"train": whole}, {"train": len(columns.cells[image_column])})
    stated = columns.splits(split_column)
    return Dataset({split: partial(arrow.rows_of, whole, stated, split) for split in Counter(stated)}, Counter(stated))


def _cells(name: str, held: Any) -> Mapping[str, Sequence[Any]]:
    if is_one_image(held):
        return {"image": [held]}
    if hasattr(held, "dataset") and hasattr(held, "indices"):  # torch's Subset
        whole = _cells(name, held.dataset)
        return {column: [cells[int(row)] for row in held.indices] for column, cells in whole.items()}
    if hasattr(held, "samples") and hasattr(held, "classes"):  # torchvision's ImageFolder
        held = [(path, held.classes[index]) for path, index in held.samples]
    elif hasattr(held, "to_pydict"):  # pyarrow
        held = held.to_pydict()
    elif hasattr(held, "columns"):  # pandas and polars
        held = {column: held[column].to_list() for column in held.columns}
    require(
        getattr(held, "transform", None) is None, f"{name} would give transformed images. Set its transform to None."
    )
    if isinstance(held, Mapping):
        return {str(column): list(cells) for column, cells in held.items()}
    require(isinstance(held, Iterable) or hasattr(held, "__getitem__"), f"{name} holds no images.")
    rows = list(held)
    require(rows, f"{name} is empty.")
    if all(isinstance(row, Mapping) for row in rows):
        return {str(column): [row.get(column) for row in rows] for column in rows[0]}
    if all(isinstance(row, tuple | list) and len(row) == 2 for row in rows):
        labels = [label.tolist() if hasattr(label, "tolist") else label for _, label in rows]
        return {"image": [image for image, _ in rows], "label": labels}
    require(all(map(is_one_image, rows)), f"{name} must hold only images or their paths, or only (image, label) pairs.")
    return {"image": rows}


def _source(columns: Columns, image_column: str, split_column: str | None, options: SourceOptions) -> Source:
    images = columns.cells[image_column]
    column, groups, problem = None, None, ""
    try:
        column, groups = columns.labels(options, [image_column, split_column]), columns.groups(options)
    except MaekitError as error:
        problem = str(error)
    labels = column.labels if column else [()] * len(images)
    if all(map(is_path, images)):
        source = files_source(columns.name, Files(Path(), list(map(os.path.expanduser, images)), labels, groups))
    else:
        shard = Images(images, labels, groups)
        source = Source(columns.name, [shard], digest([_checksum(image) for image in images], labels))
    return replace(source, label_origin=column.origin if column else "", label_problem=problem, has_fields=True)


def _checksum(image: Any) -> int | None:
    with suppress(UnreadableImage):  # named when it is read
        return checksum(image_bytes(image))
    return None
