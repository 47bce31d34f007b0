"""The data that one command reads: opening it once, saying what was understood, and choosing among its splits."""

import os
import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from maekit.common.console import say
from maekit.common.errors import MaekitError, abridged, require
from maekit.data.shards.location import without_secrets
from maekit.data.sources.class_names import with_class_names
from maekit.data.sources.describe import describe_classes, describe_splits
from maekit.data.sources.discover import discover
from maekit.data.sources.holdout import groups, held_out, held_out_by_position, shared_with
from maekit.data.sources.labels import labelled_part
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Dataset, Source, Splits, joined
from maekit.data.sources.splits import split_name

TRAINING = ("train",)
UNLABELLED = ("unlabeled", "train")
EVALUATION = ("validation", "test", "train")
_QUICK_TO_OPEN = 32  # local shards


class Sources:
    """Each data set is listed and described once, however often it is asked for."""

    def __init__(self, options: SourceOptions | None = None) -> None:
        self.options = options or SourceOptions()
        self.as_version_1 = False  # set to resume a run folder of format version 1
        self._datasets: dict[str, Dataset] = {}
        self._described: set[str] = set()

    @property
    def files(self) -> list[Path]:
        """The files that were read, beyond the images in folders and tars."""
        names = [Path(self.options.class_names).expanduser()] if self.options.class_names else []
        return names + [file for dataset in self._datasets.values() for file in dataset.files]

    def splits(self, text: str) -> Splits:
        """Every split of a source, or the one that a `:split` ending asks for. Data without splits is all `train`."""
        base, colon, asked = text.rpartition(":")
        if not colon or not re.fullmatch(r"[A-Za-z][\w-]*", asked) or os.path.exists(text):
            return self._dataset(text).splits
        splits = self._dataset(base).splits
        name = asked if asked in splits else split_name(asked)
        require(name in splits, f"{without_secrets(base)} has no split {asked!r}, only {abridged(splits)}.")
        return {"train": splits[name]}

    def open(self, text: str, preferred: tuple[str, ...] = TRAINING) -> Source:
        splits = self.splits(text)
        name = next((name for name in preferred if name in splits), next(iter(splits)))
        require(
            name in preferred or len(splits) == 1, f"Choose one of the splits {abridged(splits)}, as in SRC:{name}."
        )
        return splits[name]()

    def everything(self, text: str) -> Source:
        """All splits, one after another."""
        return joined(without_secrets(text), [open_split() for open_split in self.splits(text).values()])

    def unlabelled(self, text: str) -> Source:
        """All that may be trained on without labels: the `train` and `unlabeled` splits."""
        source = self.open(text, UNLABELLED)
        if {"unlabeled", "train"} <= self.splits(text).keys():
            return joined(f"{source.name} and the train split", [self.open(text), source])
        return source

    def validation(self, text: str | None, val: str | None) -> Source | None:
        """`val` if it is given, or else the validation split of `text`."""
        if val is not None:
            return self.open(val, EVALUATION)
        splits = {} if text is None else self.splits(text)
        return splits["validation"]() if "validation" in splits else None

    def test(self, text: str | None) -> Source | None:
        """The labelled images of the test split, if there are any."""
        splits = {} if text is None else self.splits(text)
        if "test" not in splits or "train" not in splits or not splits["test"]().label_counts.labelled:
            return None
        return self.with_labels(splits["test"]())

    def test_count(self, text: str | None) -> int:
        """As far as it is known without opening the split."""
        return self._datasets[text].counts.get("test", 0) if text in self._datasets else 0

    def with_labels(self, source: Source) -> Source:
        """The images that have a label. It is an error if none has."""
        labelled = labelled_part(source)
        self._describe_classes(source)
        if labelled is not source:
            say(f"{source.count - labelled.count:,} images of {source.name} have no label and are left out.")
        return labelled

    def labelled(self, text: str, val: str | None = None, share: float = 0.1) -> tuple[Source, Source | None]:
        """Labelled images to train on and to validate on. By default, `share` of each class is held out."""
        train = self.with_labels(self.open(text))
        present = [name for name, count in train.label_counts.classes.items() if count]
        require(len(present) > 1, f"{train.name} has only the class {abridged(present)}. A classifier needs two.")
        require(
            not self.options.group_field or groups(train),
            f"{train.name} has no {self.options.group_field!r} for --source.group_field. Pack shards with it.",
        )
        if text in self._datasets and "test" in self._datasets[text].counts:
            train, _ = self._apart(train, self.splits(text)["test"](), is_validation=False)
        if validation := self.validation(text, val):
            return self._apart(train, self.with_labels(validation), is_validation=True)
        return self.hold_out(train, share) if share else (train, None)

    def hold_out(self, train: Source, share: float) -> tuple[Source, Source | None]:
        held = (held_out_by_position if self.as_version_1 else held_out)(train, share)
        if not held.any():
            say("Too few images to hold any out.")
            return train, None
        say(f"No --val was given, so {held.sum():,} images are held out: about {share:.0%} of each class.")
        return train.select(~held), replace(train.select(held), name=f"{train.name} (held out)")

    def _apart(self, train: Source, scored: Source, is_validation: bool) -> tuple[Source, Source]:
        """Leave what the two share out of training, or out of the scoring if training would lose a class."""
        shared = shared_with(train, scored)
        if not shared.any():
            return train, scored
        overlap = f"{shared.sum():,} images of {train.name}, or their groups, are also in {scored.name}"
        rest = train.select(~shared)
        before = train.label_counts.classes
        keeps_classes = all(count or not before[name] for name, count in rest.label_counts.classes.items())
        if keeps_classes and not self.as_version_1:
            say(f"{overlap}. They are left out of training.")
            return rest, scored
        unseen = ~shared_with(scored, train)
        if is_validation and unseen.any() and not self.as_version_1:
            say(f"{overlap}. They are left out of validation.")
            return train, scored.select(unseen)
        say(f"{overlap}. Scores on those say nothing about new images.")
        return train, replace(scored, name=f"{scored.name} (also trained on)")

    def _dataset(self, text: str) -> Dataset:
        if text not in self._datasets:
            dataset = discover(text, self.options)
            for line in describe_splits(without_secrets(text), dataset):
                say(line)
            splits = {name: cache(partial(self._open_split, dataset, name)) for name in dataset.splits}
            self._datasets[text] = replace(dataset, splits=dict(splits))
        return self._datasets[text]

    def _open_split(self, dataset: Dataset, name: str) -> Source:
        source = dataset.splits[name]()
        require(source.count, f"{source.name} holds no images. Check the path.")
        if self.options.class_names and not source.label_problem:
            try:
                source = with_class_names(source, Path(self.options.class_names).expanduser())
            except MaekitError as error:
                source = replace(source, label_problem=str(error))
        if name not in dataset.counts:
            say(f"{source.name}: {source.count:,} images.")
        few = 1 if source.shards[0].cache_share else _QUICK_TO_OPEN
        if source.known_counts or len(source.shards) <= few:  # else only where labels are needed
            self._describe_classes(source)
        return source

    def _describe_classes(self, source: Source) -> None:
        if source.name not in self._described:
            self._described.add(source.name)
            say(describe_classes(source))
