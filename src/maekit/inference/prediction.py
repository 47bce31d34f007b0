"""What a classifier says of one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Prediction:
    """`label` is the likeliest class, `score` is its score, and `scores` has every class's, best first."""

    label: str
    score: float
    path: str | None
    classes: Sequence[str] = field(repr=False)
    multi_label: bool = field(repr=False)
    _scores: np.ndarray = field(repr=False, compare=False)

    @classmethod
    def of(cls, scores: np.ndarray, classes: Sequence[str], multi_label: bool, path: str | None = None) -> "Prediction":
        return cls(classes[int(scores.argmax())], float(scores.max()), path, classes, multi_label, scores)

    @property
    def scores(self) -> dict[str, float]:
        return dict(self.top(len(self.classes)))

    def top(self, count: int, threshold: float = 0.0) -> list[tuple[str, float]]:
        """The likeliest classes with their scores, best first."""
        passing = np.flatnonzero(self._scores >= threshold)
        if count < len(passing):  # sorting many classes would take longer than a small model does
            passing = passing[self._scores[passing] >= np.partition(self._scores, -count)[-count]]
        best = passing[np.argsort(-self._scores[passing], kind="stable")[:count]]
        return [(self.classes[index], float(self._scores[index])) for index in best]
