"""`classify --freeze_backbone --epochs 0`: the head is fitted in one go, to features that the cache may have."""

from dataclasses import replace

import numpy as np
from torch import nn

from maekit.common.settings import flat_fields
from maekit.data.sources.source import Source
from maekit.finetune.from_labels import FromLabels
from maekit.inference.features import labelled_features, share_features
from maekit.inference.measure import measure_from_features
from maekit.inference.metrics import Metrics
from maekit.inference.predictor import Predictor
from maekit.inference.probes import Probe, fit_probe, probe_folds
from maekit.inference.scores import Scores
from maekit.training.method import Unused
from maekit.training.run_folder import RunFolder

_OF_STEPS = ("optim.", "crop.", "augment.", "batch_size", "label_smoothing", "ema", "early_sizes", "seed", "validate_")


class FromFeatures(FromLabels):
    @property
    def val_chooses(self) -> bool:
        return False

    def finish(self, folder: RunFolder) -> None:
        spec, predictor = self.objective.spec, self.predictor(self.objective.network)
        offset = self.label_loss(spec, self.train).offset  # for --balance

        def fit() -> Probe:
            probe = self.fit_probe(predictor, probe_folds(self.train, self.learnt_before))
            return replace(probe, head=probe.head.on_host(), held_out=probe.held_out and probe.held_out.to("cpu"))

        for sampler in self.samplers:
            share_features(predictor, sampler.source)
        probe = self.runtime.on_first(fit)
        replace(probe.head, bias=probe.head.bias - offset).put_into(self.objective.network)
        self._held_out = probe.held_out and replace(probe.held_out, logits=probe.held_out.logits - offset)
        self.folds = self.folds if self._held_out else []
        super().finish(folder)

    def fit_probe(self, predictor: Predictor, folds: np.ndarray) -> Probe:
        spec = self.objective.spec
        return fit_probe(labelled_features(predictor, self.train, spec), folds, spec.multi_label)

    def cross_validated(self, folder: RunFolder) -> Scores:
        assert self._held_out is not None
        return self._held_out

    def measure(self, source: Source, network: nn.Module | None = None) -> Metrics:
        predictor = self.predictor(self.objective.network)
        share_features(predictor, source)
        return measure_from_features(predictor, source)

    def summary(self) -> dict[str, str]:
        return {"head": "a linear probe of the frozen features, with a cross-validated penalty"}

    def unused_settings(self) -> Unused:
        yield from super().unused_settings()
        for name, _ in flat_fields(self.config):
            if name.startswith(_OF_STEPS):
                yield name, "the head is fitted without steps, unless --epochs asks for some"
        if self.folds:
            yield "folds", "the probe has folds of its own"
