"""A linear probe as a whole classifier: fitted to a source, calibrated and scored."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from maekit.data.sources.content import checksums
from maekit.data.sources.source import Source
from maekit.inference.calibration import can_calibrate, fit_scale
from maekit.inference.estimates import Score, score_unseen
from maekit.inference.features import Features, labelled_features
from maekit.inference.measure import Tally
from maekit.inference.metrics import Metrics
from maekit.inference.predictor import Pooling, Predictor
from maekit.inference.probes import fit_probe, knn_scores, probe_folds
from maekit.inference.scores import Scores


class FrozenClassifier:
    def __init__(
        self, predictor: Predictor, train: Source, multi_label: bool, pool: Pooling = "model", l2: float | None = None
    ) -> None:
        self.predictor = predictor
        self.train = train
        self.pool = pool
        self.spec = replace(predictor.model.spec, classes=tuple(train.label_counts.classes), multi_label=multi_label)
        self.features = self.features_of(train)
        self.unreadable = predictor.unreadable
        self.trained_on = np.union1d(predictor.model.trained_on, checksums(train))

        # A backbone that was fine-tuned on an image gives its label away.
        learnt_before = predictor.model.backbone_trained_on
        has_seen_all = np.isin(checksums(train), learnt_before).all()
        self._scored_on = "training" if has_seen_all else "cross-validation"
        self.folds = probe_folds(train, learnt_before[:0] if has_seen_all else learnt_before)
        probe = fit_probe(self.features, self.folds, multi_label, l2)
        self.head, self.l2, self.held_out = probe.head, probe.l2, probe.held_out
        self.scale = 1.0
        if self.held_out and can_calibrate(self.held_out, self._scored_on):
            self.scale = scale = fit_scale(self.held_out, multi_label)
            self.head = replace(self.head, weight=self.head.weight * scale, bias=self.head.bias * scale)
            self.held_out = self.held_out.scaled(scale)

    def features_of(self, source: Source) -> Features:
        return labelled_features(self.predictor, source, self.spec, self.pool)

    def score(self, val: Source | None) -> Score | None:
        """On `val`, or else by cross-validation."""
        if val:
            return score_unseen(val, "validation", self.trained_on, self.measure)
        return Score(self._scored_on, self.train, self._metrics([self.held_out], self.train)) if self.held_out else None

    def measure(self, source: Source) -> Metrics:
        return self._metrics(self.head.scores(self.features_of(source)), source)

    def knn_metrics(self, score: Score, neighbours: int) -> Metrics:
        """Nearest neighbours on the images of a score."""
        features, folds = self.features, self.folds
        if score.source is not self.train:
            return self._metrics(knn_scores(features, self.features_of(score.source), neighbours), score.source)
        assert self.held_out is not None
        scored = features.select(np.isin(np.arange(len(folds)), self.held_out.positions))
        splits = [(features.select(folds != fold), scored.select(folds == fold)) for fold in range(folds.max() + 1)]
        return self._metrics((part for split in splits for part in knn_scores(*split, neighbours)), self.train)

    def _metrics(self, parts: Iterable[Scores], source: Source) -> Metrics:
        tally = Tally(self.spec, source, self.predictor.runtime)
        for scores in parts:
            tally.add(scores)
        return tally.metrics(self.unreadable if source is self.train else self.predictor.unreadable)
