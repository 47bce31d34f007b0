"""Whether pretraining helps: a linear probe of the encoder, cross-validated within the labelled validation images."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from maekit.data.sources.holdout import assign_folds
from maekit.data.sources.labels import labelled_part
from maekit.data.sources.source import Source
from maekit.inference.estimates import top1_results
from maekit.inference.features import features_of, label_matrix
from maekit.inference.predictor import Predictor
from maekit.inference.probes import fit_probe

_MOST_IMAGES = 2000
_FOLDS = 5
_PENALTY = 10.0  # fixed, so that it is quick and the scores of a run compare


@dataclass(frozen=True)
class QuickProbe:
    source: Source
    folds: np.ndarray

    @classmethod
    def of(cls, val: Source) -> Self | None:
        """None without two classes that have labels to spare."""
        if val.label_problem or not val.label_counts.labelled:
            return None
        source = labelled_part(val).sample(_MOST_IMAGES)
        if sum(count > 1 for count in source.label_counts.classes.values()) < 2:
            return None
        return cls(source, assign_folds(source, _FOLDS))

    def top1(self, encoder: Predictor) -> float:
        counts = self.source.label_counts
        labels = label_matrix(self.source, replace(encoder.model.spec, classes=tuple(counts.classes)))
        features = replace(features_of(encoder, self.source, "mean", passing=True), labels=labels)
        held_out = fit_probe(features, self.folds, counts.multi_label, _PENALTY).held_out
        return top1_results(held_out)["top1"] if held_out else float("nan")
