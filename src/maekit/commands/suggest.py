"""The `suggest` command: where a person's labelling helps most."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maekit.cli.command import Command
from maekit.commands.config import InferenceConfig
from maekit.commands.fitting import model_for
from maekit.common.console import say
from maekit.common.errors import require
from maekit.common.outputs import output_file
from maekit.common.settings import MAIN, Given
from maekit.data.sources.content import checksums
from maekit.data.sources.source import Source, joined
from maekit.data.sources.sources import Sources
from maekit.inference.features import features_of
from maekit.inference.frozen import FrozenClassifier
from maekit.inference.predictor import Predictor
from maekit.inference.selection import doubtful_labels, duplicates, look_alike, typical_images, uncertain_images
from maekit.report.suggestions import REASONS, Suggestion, as_rows, write_suggestions
from maekit.runtime.devices import single_process

_CANDIDATES = 3  # pairs whose pixels are compared, for each row
_MOST_ROWS = 2000  # of each kind, as the page holds their pictures


@dataclass(frozen=True, kw_only=True)
class SuggestConfig(InferenceConfig):
    """List images to label next, labels that look wrong, and near-duplicates across splits, with a page of pictures."""

    unlabeled: Given | None = field(default=None, metadata=MAIN)
    """More images to choose from, beside those of --data that have no label."""
    count: int = field(default=50, metadata=MAIN)
    """The most rows of each kind."""
    out: Given | None = field(default=None, metadata=MAIN)
    """A .csv file, which is valid --data once it is filled in. In Python, without it, the rows are returned."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.count <= _MOST_ROWS, f"--count must be from 1 to {_MOST_ROWS:,}.")


def run(config: SuggestConfig) -> Any:
    sources = Sources(config.source)
    splits = {name: open_split() for name, open_split in sources.splits(config.data).items()}
    train = sources.unlabelled(config.data) if "train" not in splits else splits["train"]
    require(not train.label_problem, train.label_problem)
    labelled = sources.with_labels(train) if train.label_counts.labelled else None
    pool = _pool(sources, config, labelled, splits)
    table = None if config.out is None else output_file(config.out, ".csv", sources.files, "suggestions")
    page = table and output_file(str(table.with_suffix(".html")), ".html", kind="suggestions")

    with single_process(config, "suggest") as runtime:
        predictor = Predictor(model_for(train, config, as_classifier=False), runtime, config.batch_size)
        classifier = None
        if labelled and np.count_nonzero(list(labelled.label_counts.classes.values())) > 1:
            classifier = FrozenClassifier(predictor, labelled, labelled.label_counts.multi_label)
        if labelled and np.isin(checksums(labelled), predictor.model.backbone_trained_on).any():
            say(f"{config.model} has learnt some of these labels, and cannot doubt those. Its starting weights can.")
        found = list(_to_label(predictor, pool, classifier, config.count)) if pool else []
        found += _doubtful(classifier, config.count) if classifier else []
        found += _duplicated(predictor, splits, config.count)
        if not table or not page:
            return as_rows(found)
        write_suggestions(found, predictor.model.spec.preprocessing, table, page)
    kinds = ", ".join(f"{sum(row.reason == kind for row in found):,} {kind}" for kind in REASONS)
    say(f"Wrote {table} ({kinds}). The pictures are in {page}.")
    return table


def _pool(sources: Sources, config: SuggestConfig, labelled: Source | None, splits: dict[str, Source]) -> Source | None:
    """Images without a label, less copies of those that have one or that lie in a split for scoring."""
    own = [splits[name] for name in ("train", "unlabeled") if name in splits]
    parts = own + ([sources.unlabelled(config.unlabeled)] if config.unlabeled is not None else [])
    taken = [split for name, split in splits.items() if name not in ("train", "unlabeled") and len(splits) > 1]
    pool = joined("the unlabelled images", parts or list(splits.values()))
    keys = checksums(pool)
    free = np.zeros(pool.count, bool)
    free[np.unique(keys, return_index=True)[1]] = True
    for source in filter(None, [labelled, *taken]):
        free &= ~np.isin(keys, checksums(source))
    return pool.select(free) if free.any() else None


def _to_label(
    predictor: Predictor, pool: Source, classifier: FrozenClassifier | None, count: int
) -> Iterator[Suggestion]:
    features = features_of(predictor, pool)
    if classifier is None:
        for pick in typical_images(features, count):
            yield Suggestion(
                "unlabelled", pool, pick.position, pick.score, f"typical of {pick.score:.1%} of the images"
            )
        return
    for pick in uncertain_images(features, classifier, count):
        guess = classifier.spec.classes[pick.other]
        yield Suggestion("unlabelled", pool, pick.position, pick.score, f"perhaps {guess} ({pick.score:.2f})")


def _doubtful(classifier: FrozenClassifier, count: int) -> Iterator[Suggestion]:
    for pick in doubtful_labels(classifier, count):
        other = classifier.spec.classes[pick.other]
        note = f"check {other}" if classifier.spec.multi_label else f"looks like {other}"
        yield Suggestion("doubtful", classifier.train, pick.position, pick.score, note)


def _duplicated(predictor: Predictor, splits: dict[str, Source], count: int) -> list[Suggestion]:
    """Of each pair, the row names the image that is nearer to training."""
    ordered = sorted(splits.keys() - {"unlabeled"}, key=lambda name: (name != "train", name == "test", name))
    features = {name: features_of(predictor, splits[name]) for name in ordered if len(ordered) > 1}
    found = []
    for first, second in itertools.combinations(ordered, 2):
        smaller, larger = sorted([second, first], key=lambda name: splits[name].count)
        for pick in duplicates(features[smaller], features[larger], _CANDIDATES * count):
            places = {smaller: pick.position, larger: pick.other}
            if look_alike(*(predictor.pick(splits[name], [place]).images[0] for name, place in places.items())):
                twin = splits[second], places[second]
                found.append(
                    Suggestion("duplicate", splits[first], places[first], pick.score, f"also in {second}", twin)
                )
    return sorted(found, key=lambda row: -row.score)[:count]


suggest = Command("suggest", SuggestConfig, run, needs_out=True)
