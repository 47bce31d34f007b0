"""Hugging Face data sets: Hub ids, Parquet files and `save_to_disk` folders. Image bytes are never re-encoded."""

from collections.abc import Callable, Sequence
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any

from maekit.common.errors import MaekitError, UnreadableImage, abridged, first_line, require
from maekit.common.files import digest
from maekit.data.images.files import check_bytes
from maekit.data.sources.labels import LABEL_FIELDS, find_field, parse_labels
from maekit.data.sources.source import Contents, Labels, Shard, Source, SourceOptions, Splits
from maekit.data.sources.splits import split_name, split_of_file

_IMAGE_FIELDS = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")


class Rows(Shard):
    """A memory-mapped Arrow table."""

    def __init__(self, table: Any, image_field: str, paths: Sequence[str], labels: Sequence[Labels]) -> None:
        self.table, self.image_field, self.paths, self.labels = table, image_field, paths, labels
        self.count = len(paths)

    def open(self) -> Contents:
        return Contents(self.paths, self.labels, self._read)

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


def open_saved(folder: Path, options: SourceOptions) -> Splits:
    return _splits(str(folder), _load(str(folder), lambda datasets: datasets.load_from_disk(str(folder))), options)


def open_parquet(name: str, files: Sequence[Path], options: SourceOptions) -> Splits:
    """Files named or filed as `train` and `validation` are splits, as on the Hub."""
    by_split: dict[str, list[str]] = {}
    for file in files:
        in_folder = split_name(file.parent.name) in ("validation", "test")
        split = split_of_file(file.parent.name if in_folder else file.name)
        by_split.setdefault(split, []).append(escape(str(file)))
    # Not `load_dataset`, which reports each use to a server.
    loaded = _load(
        name, lambda datasets: {key: datasets.Dataset.from_parquet(paths) for key, paths in by_split.items()}
    )
    return _splits(name, loaded, options)


def open_hub_dataset(name: str, options: SourceOptions) -> Splits:
    """`name` is `owner/data`, or `owner/data/subset`."""
    owner, repository, *subset = name.split("/")
    return _splits(name, _load(name, lambda datasets: datasets.load_dataset(f"{owner}/{repository}", *subset)), options)


def _load(name: str, read: Callable[[Any], Any]) -> Any:
    import datasets  # slow to import

    try:
        return read(datasets)
    except Exception as error:  # the library has no common base for its failures
        problem = "cannot be read" if Path(name).exists() else "is neither a path that exists nor a Hub data set"
        raise MaekitError(f"{name} {problem}: {first_line(error.__cause__ or error)}") from None


def _splits(name: str, loaded: Any, options: SourceOptions) -> Splits:
    parts = loaded if isinstance(loaded, dict) else {"train": loaded}
    named = {split: f"{name}:{split}" if len(parts) > 1 else name for split in parts}
    return {
        split_name(str(split)): partial(_source, named[split], str(split), part, options)
        for split, part in parts.items()
    }


def _source(name: str, split: str, dataset: Any, options: SourceOptions) -> Source:
    import datasets
    import pyarrow as pa
    import pyarrow.compute as pc

    features = dataset.features
    typed_images = [field for field, kind in features.items() if isinstance(kind, datasets.Image)]
    class_lists = {field: getattr(kind, "feature", kind) for field, kind in features.items()}
    class_lists = {field: kind.names for field, kind in class_lists.items() if isinstance(kind, datasets.ClassLabel)}
    image_field = find_field(features, options.image_field, _IMAGE_FIELDS, "--source.image_field", name)
    label_field = find_field(features, options.label_field, LABEL_FIELDS, "--source.label_field", name)
    image_field = image_field or (typed_images[0] if len(typed_images) == 1 else None)
    label_field = label_field or (next(iter(class_lists)) if len(class_lists) == 1 else None)
    if image_field is None:
        raise MaekitError(f"Which column of {name} holds the images: {abridged(features)}? Set --source.image_field.")

    table = dataset.data
    images = table.column(image_field)
    if pa.types.is_struct(images.type):
        stored_paths, images = pc.struct_field(images, "path").to_pylist(), pc.struct_field(images, "bytes")
    else:
        stored_paths = [None] * len(table)
    require(
        pa.types.is_binary(images.type) or pa.types.is_large_binary(images.type) or pa.types.is_null(images.type),
        f"The column {image_field!r} of {name} holds {images.type}, not images. Set --source.image_field.",
    )
    if len(set(stored_paths) - {None}) < len(table):  # rows need names that tell them apart
        stored_paths = [f"{split}/{row}/{path or ''}".rstrip("/") for row, path in enumerate(stored_paths)]

    values = table.column(label_field).to_pylist() if label_field else [None] * len(table)
    classes = [name for entry in class_lists.get(label_field, []) for name in parse_labels(entry)]
    if classes:  # -1 marks a row without a label
        lists = (value if isinstance(value, list) else [value] for value in values)
        values = [[classes[index] for index in indices if index is not None and index >= 0] for indices in lists]
    labels = [parse_labels(value, options.label_separator) for value in values]
    sizes = [] if pa.types.is_null(images.type) else pc.binary_length(images).to_pylist()
    return Source(
        name,
        [Rows(table, image_field, stored_paths, labels)],
        digest(stored_paths, labels, sizes),
        digest([Path(file["filename"]).stat().st_mtime_ns for file in dataset.cache_files]),
        known_classes=list(dict.fromkeys(classes)),
        has_fields=True,
    )
