"""`classify --freeze_backbone --unlabeled`: a probe that also learns from the guesses of inference/spreading.py."""

from dataclasses import replace

import numpy as np

from maekit.common.console import announced, say
from maekit.common.errors import require
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.source import joined
from maekit.finetune.from_features import FromFeatures
from maekit.finetune.from_labels import ONE_LABEL_ONLY
from maekit.inference.features import features_of, label_matrix
from maekit.inference.predictor import Predictor
from maekit.inference.probes import Probe
from maekit.inference.spreading import better_probe, spread_probe
from maekit.training.method import Unused

_MOST_GUESSED = 10_000  # images. Each is compared with all the others


class SpreadLabels(FromFeatures):
    def new_samplers(self) -> list[Sampler]:
        require(not self.is_multi_label(self.train), ONE_LABEL_ONLY)
        pool = self.open_unlabelled(str(self.config.unlabeled)).sample(_MOST_GUESSED)
        for scored in filter(None, [self.train, self.val]):
            pool = self.less_copies(pool, scored)
        return self.mixed_samplers(self.train, pool)

    def fit_probe(self, predictor: Predictor, folds: np.ndarray) -> Probe:
        plain = super().fit_probe(predictor, folds)
        images = joined("the images", [sampler.source for sampler in self.samplers])
        labels = label_matrix(self.train, self.objective.spec)
        labels.resize(images.count, labels.shape[1])
        features = replace(features_of(predictor, images), labels=labels)
        with announced("Spreading the labels to similar images."):
            probe = better_probe(plain, spread_probe(plain, features, folds), self.train.count)
        if probe is plain:
            say("Its guesses made the probe worse in cross-validation, so it learns from the labels alone.")
        return probe

    def unused_settings(self) -> Unused:
        yield from super().unused_settings()
        yield "unlabeled_share", "the head is fitted without batches"
