"""The scores that a trained classifier is stated with, each known by what it comes from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from maekit.common.console import say
from maekit.common.errors import MaekitError
from maekit.data.sources.holdout import unseen_part
from maekit.data.sources.source import Source
from maekit.data.sources.sources import Sources
from maekit.inference.metrics import Metrics, interval

Measure = Callable[[Source], Metrics]


@dataclass(frozen=True)
class Score:
    scored_on: str  # a key of SCORED_ON
    source: Source
    metrics: Metrics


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


def for_lineage(scores: Sequence[Score]) -> dict[str, Any]:
    """A test score comes last."""
    if not scores:
        return {}
    first = scores[0]
    entry = {"validation_images": first.metrics.count, "results": first.metrics.results(), "scored_on": first.scored_on}
    return entry | ({"test_results": scores[-1].metrics.results()} if scores[-1].scored_on == "test" else {})


def from_lineage(entry: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    """Results by what they come from, the test's first."""
    found = {"test": entry["test_results"]} if "test_results" in entry else {}
    if "top1" in (results := entry.get("results", {})):
        count = entry["validation_images"]
        low, high = interval(results["top1"], count)
        stated = {"count": count, "top1_low": low, "top1_high": high} | results  # version 1 stored the score alone
        found.setdefault(entry.get("scored_on", "selection"), stated)
    return found
