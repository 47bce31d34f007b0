"""The scores that a trained classifier is stated with, each known by what it comes from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maekit.common.console import say
from maekit.common.errors import MaekitError
from maekit.data.sources.content import checksums
from maekit.data.sources.holdout import unseen_part
from maekit.data.sources.source import Source
from maekit.data.sources.sources import Sources
from maekit.inference.metrics import Metrics, accuracy_results
from maekit.inference.scores import Scores
from maekit.models.spec import Model

Measure = Callable[[Source], Metrics]


@dataclass(frozen=True)
class Score:
    scored_on: str  # a key of SCORED_ON
    source: Source
    metrics: Metrics

    @property
    def results(self) -> dict[str, float]:
        return self.metrics.results(self.scored_on)


def score_unseen(source: Source, scored_on: str, trained_on: np.ndarray, measure: Measure) -> Score:
    """Images that the model has learnt from are left out, or if there are no others, named as what they are."""
    unseen = unseen_part(source, trained_on)
    return Score(scored_on if unseen else "training", unseen or source, measure(unseen or source))


def score_test_split(sources: Sources, data: str | None, trained_on: np.ndarray, measure: Measure) -> list[Score]:
    """The test split's, if there is one. A fault in it must not cost the model."""
    try:
        test = sources.test(data)
        return [score_unseen(test, "test", trained_on, measure)] if test else []
    except MaekitError as error:
        say(f"The test split is not scored. {error}")
        return []


def held_out_record(scores: Sequence[Score]) -> dict[str, Tensor]:
    """What a model keeps of its first score, so that it can be compared and combined with others. Never a test's."""
    if not scores or scores[0].scored_on not in ("validation", "cross-validation", "selection"):
        return {}
    sample = scores[0].metrics.sample
    keys = checksums(scores[0].source)[sample.positions.numpy()]
    return {"logits": sample.logits, "targets": sample.targets, "checksums": torch.from_numpy(keys.view(np.int64))}


def on_shared_images(models: Sequence[Model], classes: Sequence[str]) -> list[Scores]:
    """Each model's held-out scores for the images that all of them held out. None if there are no such images."""
    if not all(model.held_out and sorted(model.spec.classes) == sorted(classes) for model in models):
        return []
    shared = reduce(np.intersect1d, (model.held_out["checksums"].numpy() for model in models))
    found = []
    for model in models:
        _, _, rows = np.intersect1d(shared, model.held_out["checksums"].numpy(), return_indices=True)
        order = [model.spec.classes.index(name) for name in classes]
        logits, targets = (model.held_out[name][rows][:, order] for name in ("logits", "targets"))
        found.append(Scores(logits, targets, torch.arange(len(rows))))
    return found if len(shared) else []


def averaged(scores: Sequence[Scores]) -> Scores:
    return replace(scores[0], logits=torch.stack([each.logits for each in scores]).mean(dim=0))


def top1_results(scores: Scores, at_most: float = 100.0) -> dict[str, float]:
    top1 = 100 * float(scores.targets.gather(1, scores.logits.argmax(dim=1, keepdim=True)).double().mean())
    return accuracy_results(min(top1, at_most), len(scores), "teacher")


def for_lineage(scores: Sequence[Score]) -> dict[str, Any]:
    """A test score comes last."""
    if not scores:
        return {}
    first = scores[0]
    entry = {"validation_images": first.metrics.count, "results": first.results, "scored_on": first.scored_on}
    return entry | ({"test_results": scores[-1].results} if scores[-1].scored_on == "test" else {})


def from_lineage(entry: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    """Results by what they come from, the test's first."""
    found = {"test": entry["test_results"]} if "test_results" in entry else {}
    if "top1" in (results := entry.get("results", {})):
        stated = accuracy_results(results["top1"], entry["validation_images"]) | results  # version 1 has no interval
        found.setdefault(entry.get("scored_on", "selection"), stated)
    return found
