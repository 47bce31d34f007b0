"""How well scores rank each class, from counts, so that memory does not grow with the number of images."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import reduce
from torch import Tensor

_ALL_BINS, _BINS_PER_CLASS = 2**23, 2**18
_LARGEST = 5.0  # of asinh(logit), which spends most bins near the threshold
_CURVE_RECALLS = np.linspace(0.05, 1, 20)


@dataclass(frozen=True)
class Ranking:
    """One class against the rest, over all thresholds. Rates are in percent."""

    auc: float | None  # none if every image has the class
    average_precision: float
    threshold: float  # the highest score that still finds the wanted share of the class
    threshold_precision: float
    curve: list[float]  # the best precision at a recall of at least 5, 10, ..., 100


class ScoreHistograms:
    """For each class, how many images without it and with it have each score. Scores in one bin count as tied."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self.half = max(64, min(_BINS_PER_CLASS, _ALL_BINS // classes) // 2)
        self.counts = torch.zeros(classes, 2, 2 * self.half, dtype=torch.int32, device=device)

    def add(self, logits: Tensor, targets: Tensor) -> None:
        """The upper half of the bins holds the logits above zero."""
        bins = (logits.nan_to_num().asinh() * (self.half / _LARGEST)).ceil().clamp(1 - self.half, self.half).long()
        places = (bins + self.half - 1 + 2 * self.half * targets).T
        self.counts.view(len(self.counts), -1).scatter_add_(1, places, torch.ones_like(places, dtype=torch.int32))

    def totals(self, recall: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Ranking | None]]:
        """Over all processes: each class's images, predictions and hits, and its ranking if it has images."""
        counts = reduce(self.counts, "sum").cpu().numpy()
        above = counts[..., self.half :].sum(axis=2)
        return counts[:, 1].sum(axis=1), above.sum(axis=1), above[:, 1], list(self._rankings(counts, recall))

    def _rankings(self, counts: np.ndarray, recall: float) -> Iterator[Ranking | None]:
        for of_class in counts:
            bins = np.flatnonzero(of_class.any(axis=0))[::-1]  # by falling score
            lowest_logits = np.sinh((bins - self.half) * (_LARGEST / self.half))
            negatives, positives = of_class[:, bins].astype(np.int64)
            yield _ranking(negatives, positives, lowest_logits, recall) if positives.any() else None


def _ranking(negatives: np.ndarray, positives: np.ndarray, lowest_logits: np.ndarray, recall: float) -> Ranking:
    right, wrong = positives.cumsum(), negatives.cumsum()
    precision = 100 * right / (right + wrong)
    ordered_pairs = (negatives * (right - positives / 2)).sum()
    wanted, *on_curve = np.searchsorted(right / right[-1], np.append(recall, _CURVE_RECALLS) - 1e-9)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return Ranking(
        auc=100 * float(ordered_pairs / (right[-1] * wrong[-1])) if wrong[-1] else None,
        average_precision=float((precision * positives).sum() / right[-1]),
        threshold=float(1 / (1 + np.exp(-lowest_logits[wanted]))),
        threshold_precision=float(precision[wanted]),
        curve=best_from_here[on_curve].round(1).tolist(),
    )
