"""Measuring a classifier, from one small record per image."""

import itertools
import math
from collections.abc import Mapping
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from maekit.common.errors import abridged, require
from maekit.data.sources.labels import class_ids
from maekit.data.sources.source import Source
from maekit.inference.features import label_matrix, labelled_features
from maekit.inference.histograms import Ranking, ScoreHistograms
from maekit.inference.logistic import LinearHead
from maekit.inference.metrics import ClassMetrics, Metrics, Mistake
from maekit.inference.onnx_model import OnnxModel
from maekit.inference.predictor import Predictor
from maekit.inference.scores import Scores, as_logits, losses, probabilities
from maekit.models.spec import ModelSpec
from maekit.runtime.devices import Runtime

USUAL_RECALL = 0.9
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
_SAMPLED_LOGITS = 2**21
_ONNX_ROWS = 64
_SKEW = 3  # the largest class over the smallest
_CALIBRATION_BINS = 10


def measure(
    predictor: Predictor,
    source: Source,
    title: str | None = None,
    recall: float = USUAL_RECALL,
) -> Metrics:
    """Every process takes a share, and all return the same result."""
    spec = predictor.model.spec
    tally = Tally(spec, source, predictor.runtime)
    for batch in predictor.batches(source, title, class_ids(source, spec.classes, spec.label_aliases())):
        tally.add(Scores(predictor.logits(batch.images), batch.targets, batch.seeds))
    return tally.metrics(predictor.unreadable, recall)


def measure_onnx(model: OnnxModel, source: Source, runtime: Runtime, recall: float = USUAL_RECALL) -> Metrics:
    spec = ModelSpec("onnx", model.preprocessing, classes=model.classes, multi_label=model.multi_label)
    tally, labels = Tally(spec, source, runtime), label_matrix(source, spec)
    outputs = model.over(source, "evaluate")
    while some := list(itertools.islice(outputs, _ONNX_ROWS)):
        positions = [position for position, _, _ in some]
        scores = torch.from_numpy(np.stack([row for _, _, row in some]))
        logits = as_logits(scores, spec.multi_label)
        tally.add(
            Scores(logits, torch.from_numpy(labels[positions].toarray()), torch.tensor(positions)).to(runtime.device)
        )
    return tally.metrics(model.unreadable, recall)


def measure_from_features(predictor: Predictor, source: Source) -> Metrics:
    """For a frozen backbone, whose features the cache may have."""
    spec = predictor.model.spec
    tally = Tally(spec, source, predictor.runtime)

    def add_all() -> None:
        features = labelled_features(predictor, source, spec)
        for scores in LinearHead.of(predictor.network).scores(features):
            tally.add(scores)

    predictor.runtime.on_first(add_all)
    return tally.metrics(predictor.unreadable)


def measure_scores(scores: Scores, spec: ModelSpec, source: Source, runtime: Runtime) -> Metrics:
    """For scores that every process already has."""
    tally = Tally(spec, source, runtime)
    if runtime.rank == 0:
        tally.add(scores.to(runtime.device))
    return tally.metrics({})


class Tally:
    """Takes this process's scores for images of a source, batch by batch."""

    def __init__(self, spec: ModelSpec, source: Source, runtime: Runtime) -> None:
        require(
            spec.multi_label or not source.label_counts.multi_label,
            f"{source.name} has several labels per image, but the model gives one.",
        )
        self.spec = spec
        self.source = source
        self.runtime = runtime
        classes = len(spec.classes)
        sizes = [count for count in source.label_counts.classes.values() if count]
        is_ranked = spec.multi_label or classes == 2 or max(sizes) >= _SKEW * min(sizes)
        self._histograms = ScoreHistograms(classes, runtime.device) if is_ranked else None
        # Made at once. Small arrays that outlive a batch would pin the memory of its large ones.
        self._records = np.zeros(source.count, _RECORD)
        self._stride = math.ceil(source.count * classes / _SAMPLED_LOGITS)
        self._sampled = np.zeros((2, math.ceil(source.count / self._stride), classes), np.float32)  # logits, targets
        self._done = 0

    def add(self, scores: Scores) -> None:
        logits, multi_label = scores.logits, self.spec.multi_label
        if self._histograms:
            self._histograms.add(logits if multi_label else logits.double().softmax(dim=1).logit(), scores.targets)
        for name, values in _record(scores, multi_label).items():
            self._records[name][self._done : self._done + len(scores)] = values.cpu().numpy()
        self._done += len(scores)
        sampled = scores[scores.positions % self._stride == 0].to("cpu")
        self._sampled[:, sampled.positions.numpy() // self._stride] = sampled.logits.numpy(), sampled.targets.numpy()

    def metrics(self, unreadable: Mapping[str, str], recall: float = USUAL_RECALL) -> Metrics:
        shares = self.runtime.gather((self._records[: self._done], self._sampled, unreadable))
        records = np.concatenate([share[0] for share in shares])
        unreadable = {path: reason for share in shares for path, reason in share[2].items()}
        require(len(records), f"No image of {self.source.name} can be read: {abridged(unreadable)}.")
        logits, targets = torch.from_numpy(sum(share[1] for share in shares))
        sample = Scores(logits, targets.bool(), self._stride * torch.arange(len(logits)))[targets.any(dim=1)]

        classes = self.spec.classes
        labels, predicted, count = records["label"], records["predicted"], len(classes)
        per_class = self._per_class(records, recall)
        rankings = [row.ranking for row in per_class if row.ranking]
        aucs = [ranking.auc for ranking in rankings if ranking.auc is not None]
        confusion = None
        if not self.spec.multi_label and count <= _LARGEST_MATRIX:
            confusion = np.bincount(labels * count + predicted, minlength=count**2).reshape(count, count).tolist()
        wrong = records[~records["top1"]]
        return Metrics(
            count=len(records),
            top1=100 * int(records["top1"].sum()) / len(records),
            top5=100 * int(records["top5"].sum()) / len(records) if count > 5 else None,
            loss=float(records["loss"].mean(dtype=np.float64)),
            balanced_accuracy=fmean(row.recall for row in per_class if row.recall is not None),
            mean_average_precision=fmean(r.average_precision for r in rankings) if self.spec.multi_label else None,
            auc=fmean(aucs) if aucs else None,
            calibration_error=_calibration_error(records["score"], records["top1"]),
            wanted_recall=100 * recall,
            per_class=per_class,
            confusion=confusion,
            unreadable=unreadable,
            mistakes=[
                Mistake(int(row["position"]), classes[row["label"]], classes[row["predicted"]], float(row["score"]))
                for row in wrong[np.argsort(-wrong["loss"], kind="stable")[:_WORST_MISTAKES]]
            ],
            predictions=predicted.copy(),
            sample=sample,
        )

    def _per_class(self, records: np.ndarray, recall: float) -> list[ClassMetrics]:
        classes = self.spec.classes
        rankings: list[Ranking | None] = [None] * len(classes)
        if self._histograms:
            actual, called, right, rankings = self._histograms.totals(recall)
        if not self.spec.multi_label:  # the best class is predicted, whatever its score
            ids = records["label"], records["predicted"], records["label"][records["top1"]]
            actual, called, right = (np.bincount(each, minlength=len(classes)) for each in ids)
        return [
            ClassMetrics(
                name, int(actual[c]), _percent(right[c], called[c]), _percent(right[c], actual[c]), rankings[c]
            )
            for c, name in enumerate(classes)
        ]


def _record(scores: Scores, multi_label: bool) -> dict[str, Tensor]:
    logits, targets = scores.logits, scores.targets
    top = logits.topk(min(5, logits.shape[1])).indices
    hits = targets.gather(1, top)
    return {
        "position": scores.positions,
        "label": targets.to(torch.uint8).argmax(dim=1),
        "predicted": top[:, 0],
        "top1": hits[:, 0],
        "top5": hits.any(dim=1),
        "loss": losses(logits, targets, multi_label),
        "score": probabilities(logits, multi_label).amax(dim=1),
    }


def _calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    bins = np.minimum(np.nan_to_num(scores) * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return 100 * float(np.abs(np.bincount(bins, scores - right)).sum()) / len(scores)


def _percent(part: int, whole: int) -> float | None:
    return 100 * int(part) / int(whole) if whole else None
