"""Classification metrics, from one small record per image."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from maekit.common.errors import abridged, require
from maekit.data.sources.source import Source
from maekit.inference.predictor import Predictor

# Each headline measure's name, with its type on the Hub and its title. The one that ranks models comes first.
MEASURES = {
    "mean_average_precision": ("mean_average_precision", "Mean average precision"),
    "top1": ("accuracy", "Top-1 accuracy"),
    "top5": ("top_5_accuracy", "Top-5 accuracy"),
    "balanced_accuracy": ("balanced_accuracy", "Balanced accuracy"),
}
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
    spec, records = predictor.model.spec, []
    require(
        spec.multi_label or not source.label_counts.multi_label,
        f"{source.name} has several labels per image, but the model gives one.",
    )
    for batch in predictor.batches(source, title, class_ids):
        logits, targets = predictor.logits(batch.images), batch.targets
        top = logits.topk(min(5, logits.shape[1])).indices
        record = {"position": batch.seeds, "predicted": top[:, 0], "hits": targets.gather(1, top)}
        if spec.multi_label:
            loss = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").mean(dim=1)
            record |= {"loss": loss, "score": logits.sigmoid().amax(1), "logits": logits, "targets": targets}
        else:
            record |= {
                "loss": F.cross_entropy(logits, targets.float(), reduction="none"),
                "score": logits.softmax(1).amax(1),
            }
        record["label"] = targets.to(torch.uint8).argmax(dim=1)
        records.append({name: values.cpu().numpy() for name, values in record.items()})

    shares = predictor.runtime.gather((records, predictor.unreadable))
    records = [record for share, _ in shares for record in share]
    unreadable = {path: reason for _, found in shares for path, reason in found.items()}
    require(records, f"No image of {source.name} can be read: {abridged(unreadable)}.")
    columns = {name: np.concatenate([record[name] for record in records]) for name in records[0]}
    return _summarise(columns, spec.classes, unreadable)


def _summarise(columns: dict[str, np.ndarray], classes: Sequence[str], unreadable: dict[str, str]) -> Metrics:
    labels, predicted, hits, count = columns["label"], columns["predicted"], columns["hits"], len(classes)
    confusion, average_precision = None, None
    if "logits" in columns:
        from sklearn.metrics import average_precision_score  # slow to import

        targets, chosen = columns["targets"], columns["logits"] > 0
        actual, called, right = targets.sum(0), chosen.sum(0), (targets & chosen).sum(0)
        scores = np.nan_to_num(columns["logits"])
        per_class = [average_precision_score(targets[:, c], scores[:, c]) for c in np.flatnonzero(actual)]
        average_precision = 100 * float(np.mean(per_class))
    else:
        actual, called, right = (np.bincount(ids, minlength=count) for ids in (labels, predicted, labels[hits[:, 0]]))
        if count <= _LARGEST_MATRIX:
            confusion = np.bincount(labels * count + predicted, minlength=count**2).reshape(count, count).tolist()

    wrong = np.flatnonzero(~hits[:, 0])
    worst = wrong[np.argsort(-columns["loss"][wrong], kind="stable")[:_WORST_MISTAKES]]
    return Metrics(
        count=len(labels),
        top1=100 * int(hits[:, 0].sum()) / len(labels),
        top5=100 * int(hits.any(axis=1).sum()) / len(labels) if count > 5 else None,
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
        predictions=predicted,
    )


def _percent(part: int, whole: int) -> float | None:
    return 100 * int(part) / int(whole) if whole else None
