"""From what the user typed as SRC to a data set."""

import re
from dataclasses import replace
from pathlib import Path

from maekit.common.errors import MaekitError, require
from maekit.common.objects import object_named
from maekit.common.outputs import is_embeddings
from maekit.data.images.files import IMAGE_EXTENSIONS, extension
from maekit.data.shards.location import Location, is_url, without_secrets
from maekit.data.shards.manifest import MANIFEST, UNFINISHED
from maekit.data.sources import arrow, folders, memory, tars
from maekit.data.sources.digits import DIGITS, digits_folder
from maekit.data.sources.listing import Listing
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Dataset
from maekit.data.sources.splits import folder_of, split_name
from maekit.data.sources.table_file import TABLE_EXTENSIONS

_FILE_KINDS = IMAGE_EXTENSIONS | TABLE_EXTENSIONS | {"tar", "gz", "tgz", "parquet"}


def discover(text: str, options: SourceOptions) -> Dataset:
    require(text.strip(), "The data source is an empty string. Check the variable that should hold it.")
    if (held := object_named(text)) is not None:
        return memory.open_object(text, held, options)
    if is_url(text):
        if tars.is_tar(without_secrets(text).rstrip("}")):
            return tars.open_tar_pattern(text, options)
        return tars.open_tar_folder(Location(text), options)
    path = Path(text).expanduser()
    if path.is_dir():
        return _open_folder(path, options)
    if path.is_file():
        return _open_file(path, options)
    if text == DIGITS:
        return _open_folder(digits_folder(), options)
    if re.search(r"[*?\[{]", text):
        return tars.open_tar_pattern(str(path), options)
    looks_local = Path(text.partition("/")[0]).exists() or extension(path.name) in _FILE_KINDS
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+){1,2}", text) and not looks_local:
        return arrow.open_hub_dataset(text, options)
    raise MaekitError(f"{text} does not exist. Check the path.")


def _open_file(path: Path, options: SourceOptions) -> Dataset:
    ending = extension(path.name)
    if tars.is_tar(path.name):
        return tars.open_tar_pattern(str(path), options)
    if ending in TABLE_EXTENSIONS:
        return folders.open_listed_images(path, options)
    if ending == "parquet":
        return arrow.open_parquet(str(path), path.parent, [path.name], options)
    require(ending in IMAGE_EXTENSIONS, f"{path} is not an image, tar, label table or Parquet file. Unpack it first.")
    return folders.open_image(path)


def _open_folder(folder: Path, options: SourceOptions) -> Dataset:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return arrow.open_saved(folder, options)
    if (folder / MANIFEST).exists() or (folder / UNFINISHED).exists():
        return tars.open_tar_folder(Location(str(folder.absolute())), options)
    listing = Listing(folder)
    archives = [path for path in listing.with_extension("tar", "tgz", "gz") if tars.is_tar(path)]
    if listing.images:  # a stray archive among images is not the data, unless it is all that a split's folder holds
        return _with_archives(listing, archives, options)
    if archives := [path for path in archives if "/" not in path] or archives:
        return _open_archives(folder, archives, options)
    if parquet := [path for path in listing.with_extension("parquet") if not is_embeddings(folder / path)]:
        return arrow.open_parquet(str(folder), folder, parquet, options)
    return folders.open_folder(listing, options)


def _open_archives(folder: Path, archives: list[str], options: SourceOptions) -> Dataset:
    return tars.open_tars(str(folder), [Location(str(folder.absolute() / path)) for path in archives], options)


def _with_archives(listing: Listing, archives: list[str], options: SourceOptions) -> Dataset:
    with_images = {folder.partition("/")[0] for folder in listing.images_in}
    by_split: dict[str, list[str]] = {}
    for path in archives:
        top = path.partition("/")[0]
        if top not in with_images and split_name(top) in ("train", "validation", "test"):
            by_split.setdefault(split_name(top), []).append(path)
    dataset = folders.open_folder(listing, options, [folder_of(paths[0]) for paths in by_split.values()])
    packed = {split: _open_archives(listing.root, paths, options).splits["train"] for split, paths in by_split.items()}
    return replace(dataset, splits=packed | dataset.splits)
