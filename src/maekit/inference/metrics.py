"""Classification metrics, from one small record per image."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.common.errors import abridged, require
from maekit.data.batch import Batch
from maekit.data.sources.source import Source
from maekit.inference.histograms import ScoreHistograms
from maekit.inference.predictor import Predictor

# Each headline measure's name, with its type on the Hub and its title. The one that ranks models comes first.
MEASURES = {
    "mean_average_precision": ("mean_average_precision", "Mean average precision"),
    "top1": ("accuracy", "Top-1 accuracy"),
    "top5": ("top_5_accuracy", "Top-5 accuracy"),
    "balanced_accuracy": ("balanced_accuracy", "Balanced accuracy"),
}
_RECORD = np.dtype(
    [
        ("position", int),
        ("label", int),
        ("predicted", int),
        ("top1", bool),
        ("top5", bool),
        ("loss", "f4"),
        ("score", "f4"),
    ]
)
_WORST_MISTAKES = 24
_LARGEST_MATRIX = 2000  # classes; beyond that the matrix would take gigabytes


@dataclass(frozen=True)
class ClassMetrics:
    name: str
    count: int
    precision: float | None  # none if the class was never predicted
    recall: float | None  # none if the class has no images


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
    per_class: list[ClassMetrics]
    confusion: list[list[int]] | None  # rows are true classes
    unreadable: dict[str, str]
    mistakes: list[Mistake]
    predictions: np.ndarray  # each image's best class id

    def headline(self) -> dict[str, float]:
        return {name: value for name in MEASURES if (value := getattr(self, name)) is not None}

    def to_json(self) -> dict[str, Any]:
        return {
            "count": self.count,
            **self.headline(),
            "loss": self.loss,
            "per_class": [asdict(row) for row in self.per_class],
            "confusion": self.confusion,
            "unreadable": self.unreadable,
        }


def measure(predictor: Predictor, source: Source, class_ids: Mapping[str, int], title: str | None = None) -> Metrics:
    """Every process takes a share, and all return the same result."""
    spec = predictor.model.spec
    require(
        spec.multi_label or not source.label_counts.multi_label,
        f"{source.name} has several labels per image, but the model gives one.",
    )
    histograms = ScoreHistograms(len(spec.classes), predictor.runtime.device) if spec.multi_label else None
    # Made at once. Small arrays that outlive a batch would pin the memory of its large ones.
    records = np.zeros(source.count, _RECORD)
    done = 0
    for batch in predictor.batches(source, title, class_ids):
        logits = predictor.logits(batch.images)
        if histograms:
            histograms.add(logits, batch.targets)
        for name, values in _record(logits, batch, spec.multi_label).items():
            records[name][done : done + len(batch)] = values.cpu().numpy()
        done += len(batch)

    shares = predictor.runtime.gather((records[:done], predictor.unreadable))
    records = np.concatenate([share for share, _ in shares])
    unreadable = {path: reason for _, found in shares for path, reason in found.items()}
    require(len(records), f"No image of {source.name} can be read: {abridged(unreadable)}.")
    return _summarise(records, histograms, spec.classes, unreadable)


def _record(logits: Tensor, batch: Batch, multi_label: bool) -> dict[str, Tensor]:
    targets = batch.targets
    top = logits.topk(min(5, logits.shape[1])).indices
    hits = targets.gather(1, top)
    if multi_label:
        loss = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").mean(dim=1)
    else:
        loss = F.cross_entropy(logits, targets.float(), reduction="none")
    return {
        "position": batch.seeds,
        "label": targets.to(torch.uint8).argmax(dim=1),
        "predicted": top[:, 0],
        "top1": hits[:, 0],
        "top5": hits.any(dim=1),
        "loss": loss,
        "score": (logits.sigmoid() if multi_label else logits.softmax(dim=1)).amax(dim=1),
    }


def _summarise(
    columns: np.ndarray, histograms: ScoreHistograms | None, classes: Sequence[str], unreadable: dict[str, str]
) -> Metrics:
    labels, predicted, count = columns["label"], columns["predicted"], len(classes)
    confusion = average_precision = None
    if histograms:
        actual, called, right, average_precision = histograms.totals()
    else:
        actual, called, right = (
            np.bincount(ids, minlength=count) for ids in (labels, predicted, labels[columns["top1"]])
        )
        if count <= _LARGEST_MATRIX:
            confusion = np.bincount(labels * count + predicted, minlength=count**2).reshape(count, count).tolist()

    wrong = np.flatnonzero(~columns["top1"])
    worst = wrong[np.argsort(-columns["loss"][wrong], kind="stable")[:_WORST_MISTAKES]]
    return Metrics(
        count=len(labels),
        top1=100 * int(columns["top1"].sum()) / len(labels),
        top5=100 * int(columns["top5"].sum()) / len(labels) if count > 5 else None,
        loss=float(columns["loss"].mean(dtype=np.float64)),
        balanced_accuracy=100 * float((right[actual > 0] / actual[actual > 0]).mean()),
        mean_average_precision=average_precision,
        per_class=[
            ClassMetrics(name, int(actual[c]), _percent(right[c], called[c]), _percent(right[c], actual[c]))
            for c, name in enumerate(classes)
        ],
        confusion=confusion,
        unreadable=unreadable,
        mistakes=[
            Mistake(int(columns["position"][i]), classes[labels[i]], classes[predicted[i]], float(columns["score"][i]))
            for i in worst
        ],
        predictions=predicted.copy(),
    )


def _percent(part: int, whole: int) -> float | None:
    return 100 * int(part) / int(whole) if whole else None
