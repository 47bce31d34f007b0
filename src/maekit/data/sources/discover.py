"""From what the user typed as SRC to a source."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from maekit.common.console import say
from maekit.common.errors import MaekitError, abridged, require
from maekit.data.images.files import IMAGE_EXTENSIONS, extension
from maekit.data.shards.location import Location, is_url, without_secrets
from maekit.data.shards.manifest import MANIFEST
from maekit.data.sources import arrow, folders, tables, tars
from maekit.data.sources.digits import DIGITS, digits_folder
from maekit.data.sources.labels import hold_out, labelled_part, with_class_names
from maekit.data.sources.source import Source, SourceOptions, Splits, joined
from maekit.data.sources.splits import split_name

TRAINING = ("train",)
UNLABELLED = ("unlabeled", "train")
EVALUATION = ("validation", "test", "train")


class Sources:
    """Opens what a command reads. Each source is listed once, however often it is asked for."""

    def __init__(self, options: SourceOptions | None = None) -> None:
        self.options = options or SourceOptions()
        self._found: dict[str, Splits] = {}

    def splits(self, text: str) -> Splits:
        """Every split of a source, or the one that a `:split` ending asks for. Data without splits is all `train`."""
        base, colon, asked = text.rpartition(":")
        if not colon or not re.fullmatch(r"[A-Za-z][\w-]*", asked) or os.path.exists(text):
            return self._splits_of(text)
        splits = self._splits_of(base)
        require(
            split_name(asked) in splits, f"{without_secrets(base)} has no split {asked!r}, only {abridged(splits)}."
        )
        return {"train": splits[split_name(asked)]}

    def open(self, text: str, preferred: tuple[str, ...] = TRAINING) -> Source:
        return choose_split(self.splits(text), preferred)

    def everything(self, text: str) -> Source:
        """All splits, one after another."""
        return joined(without_secrets(text), [open_split() for open_split in self.splits(text).values()])

    def unlabelled(self, text: str) -> Source:
        """All that may be trained on without labels: the `train` and `unlabeled` splits."""
        splits = self.splits(text)
        source = choose_split(splits, UNLABELLED)
        if "unlabeled" in splits and "train" in splits:
            return joined(f"{source.name} and the train split", [splits["train"](), source])
        return source

    def validation(self, text: str | None, val: str | None) -> Source | None:
        """`val` if it is given, or else the validation split of `text`."""
        if val is not None:
            return self.open(val, EVALUATION)
        splits = {} if text is None else self.splits(text)
        return splits["validation"]() if "validation" in splits else None

    def labelled(self, text: str, val: str | None = None, share: float = 0.1) -> tuple[Source, Source | None]:
        """Labelled images to train on and to validate on. By default, `share` of each class is held out."""
        everything = self.open(text)
        train = labelled_part(everything)
        if train is not everything:
            say(f"{everything.count - train.count:,} images of {train.name} have no label and are left out.")
        present = [name for name, count in train.label_counts.classes.items() if count]
        require(len(present) > 1, f"{train.name} has only the class {abridged(present)}. A classifier needs two.")
        if validation := self.validation(text, val):
            return train, labelled_part(validation)
        if not share:
            return train, None
        train, held = hold_out(train, share)
        if held is None:
            say("Too few images to hold any out.")
            return train, None
        say(f"No --val was given, so {share:.0%} of each class is held out.")
        return train, replace(held, name=f"{train.name} (held out)")

    def _splits_of(self, text: str) -> Splits:
        if text not in self._found:
            found = _find(text, self.options)
            self._found[text] = {name: cache(partial(_finish, found[name], self.options)) for name in found}
        return self._found[text]


def choose_split(splits: Splits, preferred: tuple[str, ...]) -> Source:
    name = next((name for name in preferred if name in splits), next(iter(splits)))
    require(name in preferred or len(splits) == 1, f"Choose one of the splits {abridged(splits)}, as in SRC:{name}.")
    return splits[name]()


def _finish(open_split: Callable[[], Source], options: SourceOptions) -> Source:
    source = open_split()
    require(source.count, f"{source.name} holds no images. Check the path.")
    return with_class_names(source, options.class_names) if options.class_names else source


def _find(text: str, options: SourceOptions) -> Splits:
    require(text.strip(), "The data source is an empty string. Check the variable that should hold it.")
    if is_url(text):
        if tars.is_tar(without_secrets(text).rstrip("}")):
            return tars.open_tar_pattern(text, options)
        splits = tars.open_tar_folder(Location(text), options)
        require(splits, f"{without_secrets(text)} lists no shards. Name them, as in .../train-{{000..099}}.tar.")
        return splits
    path = Path(text).expanduser()
    if path.is_dir():
        return _open_folder(path, path, options)
    if path.is_file():
        return _open_file(path, options)
    if text == DIGITS:
        return _open_folder(folder := digits_folder(), folder, options)
    if re.search(r"[*?\[{]", text):
        return tars.open_tar_pattern(str(path), options)
    looks_local = Path(text.partition("/")[0]).exists() or extension(path.name) in _FILE_KINDS
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+){1,2}", text) and not looks_local:
        return arrow.open_hub_dataset(text, options)
    raise MaekitError(f"{text} does not exist. Check the path.")


_FILE_KINDS = IMAGE_EXTENSIONS | tables.TABLE_EXTENSIONS | {"tar", "gz", "tgz", "parquet"}


def _open_file(path: Path, options: SourceOptions) -> Splits:
    ending = extension(path.name)
    if tars.is_tar(path.name):
        return tars.open_tar_pattern(str(path), options)
    if ending in tables.TABLE_EXTENSIONS:
        return tables.open_table(path, options)
    if ending == "parquet":
        return arrow.open_parquet(str(path), [path], options)
    require(ending in IMAGE_EXTENSIONS, f"{path} is not an image, tar, label table or Parquet file. Unpack it first.")
    return folders.single_image(path)


def _open_folder(folder: Path, root: Path, options: SourceOptions) -> Splits:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return arrow.open_saved(folder, options)
    has_images = next(folders.find_files(folder), None) is not None
    # A stray archive among images is not the data.
    if (not has_images or (folder / MANIFEST).exists()) and (
        splits := tars.open_tar_folder(Location(str(folder.absolute())), options)
    ):
        return splits
    for name in tables.TABLES_BESIDE_IMAGES:
        if (folder / name).is_file():
            return tables.open_table(folder / name, options, whole_folder=True)
    if not has_images and (files := [folder / path for path in folders.find_files(folder, frozenset(["parquet"]))]):
        return arrow.open_parquet(str(folder), files, options)
    if folder == root and (by_split := folders.split_folders(folder)):
        return {split: partial(_open_split_folder, path, root, options) for split, path in by_split.items()}
    return {"train": partial(folders.open_class_folders, folder, root)}


def _open_split_folder(folder: Path, root: Path, options: SourceOptions) -> Source:
    return choose_split(_open_folder(folder, root, options), TRAINING)
