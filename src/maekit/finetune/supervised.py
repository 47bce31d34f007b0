"""What fine-tuning and distillation share as methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from maekit.common.errors import require
from maekit.data.augment.augmenter import AugmentConfig
from maekit.data.sources.labels import class_ids
from maekit.data.sources.source import Source
from maekit.inference.metrics import Metrics, measure
from maekit.models.spec import ModelSpec
from maekit.objectives.classification import LabelLoss
from maekit.report.figures import classifier_report
from maekit.report.page import Report
from maekit.runtime.devices import Runtime
from maekit.training.config import TrainConfig
from maekit.training.inputs import Inputs
from maekit.training.method import Method, Unused, Validation
from maekit.training.run_folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(TrainConfig):
    val_share: float = 0.1
    """The share of each class to hold out when there is no other validation data. 0 trains on everything."""
    label_smoothing: float = 0.0
    """The share of each label's weight that is spread over all classes."""
    balance: bool = False
    """Make up for skewed class sizes, so that rare classes are predicted as readily as common ones."""
    multi_label: bool = False
    """Score each class on its own. It is implied when an image has several labels."""
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.val_share < 1, "--val_share must be at least 0 and below 1.")
        require(0 <= self.label_smoothing < 1, "--label_smoothing must be at least 0 and below 1.")


class SupervisedMethod(Method):
    """Trains a classifier, and keeps the weights that validate best."""

    config: SupervisedConfig

    def __init__(self, config: SupervisedConfig, inputs: Inputs, runtime: Runtime) -> None:
        super().__init__(config, inputs, runtime)
        self.augment = config.augment

    def classifier_spec(self, spec: ModelSpec, classes: Sequence[str], multi_label: bool) -> ModelSpec:
        spec = replace(spec, classes=tuple(classes), multi_label=multi_label, pretraining=None)
        self.val_ids = class_ids(self.val, spec.classes, spec.label_aliases()) if self.val else {}
        return spec

    def is_multi_label(self, train: Source | None) -> bool:
        return self.config.multi_label or any(source.label_counts.multi_label for source in (train, self.val) if source)

    def label_loss(self, spec: ModelSpec, train: Source | None) -> LabelLoss:
        shares = None
        if self.config.balance and train:
            shares = torch.tensor([train.label_counts.classes[name] / train.count for name in spec.classes])
        return LabelLoss(spec.multi_label, self.config.label_smoothing, shares)

    def validate(self, network: nn.Module) -> Validation:
        metrics = self.measure(network)
        headline = metrics.headline()
        score = next(iter(headline.values()))
        if self.config.balance and not self.objective.spec.multi_label:
            score = metrics.balanced_accuracy
        unscored = {"val_unreadable": len(metrics.unreadable)} if metrics.unreadable else {}
        return Validation({**headline, "val_loss": metrics.loss, **unscored}, (score, -metrics.loss))

    def measure(self, network: nn.Module) -> Metrics:
        assert self.val is not None
        return measure(self.predictor(network), self.val, self.val_ids)

    def report(self, folder: RunFolder) -> Report:
        metrics = self.measure(self.objective.network) if self.val else None
        shown = self.val or self.samplers[-1].source
        return classifier_report(self.predictor(self.objective.network), shown, metrics)

    def unused_settings(self) -> Unused:
        config = self.config
        if not config.augment.operations:
            yield "augment.magnitude", "RandAugment is off, as --augment.operations is 0"
        if self.inputs.sources.validation(config.data, config.val):
            yield "val_share", "there are validation images already"


def numbered_classes(source: Source) -> dict[str, int]:
    return {name: index for index, name in enumerate(source.label_counts.classes)}
