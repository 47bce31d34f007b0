"""What is known about a classifier once it has been measured, and how that is stated."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from maekit.inference.histograms import Ranking
from maekit.inference.scores import Scores

# Each headline measure's name, with its type on the Hub and its title. The one that ranks models comes first.
MEASURES = {
    "mean_average_precision": ("mean_average_precision", "Mean average precision"),
    "top1": ("accuracy", "Top-1 accuracy"),
    "top5": ("top_5_accuracy", "Top-5 accuracy"),
    "balanced_accuracy": ("balanced_accuracy", "Balanced accuracy"),
    "auc": ("roc_auc", "Area under the ROC curve"),
}
# What a score can come from. Only those in ESTIMATES say what to expect of new images.
SCORED_ON = {
    "test": "test images",
    "validation": "validation images that did not choose its weights",
    "cross-validation": "images in cross-validation",
    "teacher": "images that its teacher held out, as a cautious estimate",
    "selection": "validation images that also chose the weights, so it is not an estimate",
    "unsure": "images that its starting weights or teacher may have learnt from, so it is not an estimate",
    "training": "images whose labels were learnt from, so it is not an estimate",
}
ESTIMATES = ("test", "validation", "cross-validation", "teacher")
# Folds share their training images, so their errors vary more than independent ones would (Bates et al., 2021).
_FOLD_VARIANCE = 1.5
_Z = 1.959964  # 95% of a normal distribution lies within this many deviations


@dataclass(frozen=True)
class ClassMetrics:
    name: str
    count: int
    precision: float | None  # none if the class was never predicted
    recall: float | None  # none if the class has no images
    ranking: Ranking | None = None  # for two classes, multi-label and skewed data


@dataclass(frozen=True)
class Mistake:
    position: int  # in the source
    label: str
    predicted: str
    score: float


@dataclass(frozen=True)
class Metrics:
    """Rates are in percent. For multi-label data, `top1` counts images whose best-scored class is one of theirs."""

    count: int
    top1: float
    top5: float | None
    loss: float
    balanced_accuracy: float
    mean_average_precision: float | None
    auc: float | None  # the mean over the classes
    calibration_error: float  # the mean gap between the best score and how often it is right, over ten bins
    wanted_recall: float  # that of each ranking's threshold
    per_class: list[ClassMetrics]
    confusion: list[list[int]] | None  # rows are true classes
    unreadable: dict[str, str]
    mistakes: list[Mistake]
    predictions: np.ndarray  # each image's best class id
    sample: Scores  # of all the images, or of an even share of very many

    @property
    def top1_low(self) -> float:
        return interval(self.top1, self.count)[0]

    @property
    def top1_high(self) -> float:
        return interval(self.top1, self.count)[1]

    def headline(self) -> dict[str, float]:
        return {name: value for name in MEASURES if (value := getattr(self, name)) is not None}

    def results(self, scored_on: str = "test") -> dict[str, float]:
        """The headline and the count, with each accuracy's 95% interval as `_low` and `_high`."""
        sizes = [row.count for row in self.per_class if row.count]
        # A mean of the classes' recalls varies like one accuracy on this many images.
        counts = {
            "top1": self.count,
            "top5": self.count,
            "balanced_accuracy": len(sizes) ** 2 / sum(1 / n for n in sizes),
        }
        results: dict[str, float] = {"count": self.count}
        for name, value in self.headline().items():
            results[name] = value
            if name in counts:
                results[f"{name}_low"], results[f"{name}_high"] = interval(value, counts[name], scored_on)
        return results | {"calibration_error": self.calibration_error}

    def to_json(self) -> dict[str, Any]:
        return {
            **self.results(),
            "loss": self.loss,
            "per_class": [_flat(row) for row in self.per_class],
            "confusion": self.confusion,
            "unreadable": self.unreadable,
        }


def interval(percent: float, count: float, scored_on: str = "test") -> tuple[float, float]:
    """Wilson's 95% interval, which stays sensible for few images and near 100%."""
    count /= _FOLD_VARIANCE if scored_on in ("cross-validation", "teacher") else 1
    share, spread = percent / 100, _Z**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(share * (1 - share) * spread + spread**2 / 4) / (1 + spread)
    return min(percent, max(0.0, 100 * (centre - half))), max(percent, min(100.0, 100 * (centre + half)))


def accuracy_results(top1: float, count: int, scored_on: str = "test") -> dict[str, float]:
    low, high = interval(top1, count, scored_on)
    return {"count": count, "top1": top1, "top1_low": low, "top1_high": high}


def with_interval(results: Mapping[str, float], name: str = "top1") -> str:
    bounds = f" ({results[f'{name}_low']:.1f} to {results[f'{name}_high']:.1f})" if f"{name}_low" in results else ""
    return f"{results[name]:.1f}{bounds}"


def in_words(results: Mapping[str, float], scored_on: str) -> str:
    return (
        f"Top-1 is {results['top1']:.1f}% (95% interval {results['top1_low']:.1f} to {results['top1_high']:.1f}), "
        f"on {results['count']:,} {SCORED_ON[scored_on]}."
    )


def _flat(row: ClassMetrics) -> dict[str, Any]:
    values = asdict(row)
    return {name: value for name, value in values.items() if name != "ranking"} | (values["ranking"] or {})
