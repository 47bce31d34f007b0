"""Multi-label measures from counts of scores, so that memory does not grow with the number of images."""

import numpy as np
import torch
from accelerate.utils import reduce
from torch import Tensor

_ALL_BINS, _BINS_PER_CLASS = 2**23, 2**18
_LARGEST = 5.0  # of asinh(logit), which spends most bins near the threshold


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

    def totals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Over all processes: each class's images, predictions and hits, and the mean average precision."""
        counts = reduce(self.counts, "sum").cpu().numpy()
        above = counts[..., self.half :].sum(axis=2)
        actual = counts[:, 1].sum(axis=1)
        precisions = [_average_precision(*counts[index, :, ::-1]) for index in np.flatnonzero(actual)]
        return actual, above.sum(axis=1), above[:, 1], 100 * float(np.mean(precisions))


def _average_precision(negatives: np.ndarray, positives: np.ndarray) -> float:
    """From counts by falling score."""
    right = positives.cumsum()
    precision = right / np.maximum(1, right + negatives.cumsum())
    return float((precision * positives).sum() / right[-1])
