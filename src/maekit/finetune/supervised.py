"""What fine-tuning and distillation share as stages."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from maekit.common.errors import require
from maekit.data.augment.augmenter import AugmentConfig, Augmenter, Normaliser
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.labels import class_ids
from maekit.data.sources.source import Source
from maekit.inference.metrics import Metrics, measure
from maekit.inference.predictor import Predictor
from maekit.models.spec import Model, ModelSpec
from maekit.objectives.classification import LabelLoss
from maekit.runtime.devices import Runtime
from maekit.training.config import TrainConfig
from maekit.training.trainer import Validation


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(TrainConfig):
    val_share: float = 0.1
    """The share of each class to hold out when there is no other validation data. 0 trains on everything."""
    label_smoothing: float = 0.0
    balance: bool = False
    """Make up for skewed class sizes, so that rare classes are predicted as readily as common ones."""
    multi_label: bool = False
    """Score each class on its own. It is implied when an image has several labels."""
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.val_share < 1, "--val_share must be at least 0 and below 1.")
        require(0 <= self.label_smoothing < 1, "--label_smoothing must be at least 0 and below 1.")


def with_head(spec: ModelSpec, classes: Sequence[str], multi_label: bool, pool: str | None) -> ModelSpec:
    args = spec.args | ({"global_pool": pool} if pool else {})
    return replace(spec, args=args, classes=tuple(classes), multi_label=multi_label, pretraining=None)


def is_multi_label(config: SupervisedConfig, *sources: Source | None) -> bool:
    return config.multi_label or any(source.label_counts.multi_label for source in sources if source)


def label_loss(config: SupervisedConfig, spec: ModelSpec, train: Source | None) -> LabelLoss:
    shares = None
    if config.balance and train:
        shares = torch.tensor([train.label_counts.classes[name] / train.count for name in spec.classes])
    return LabelLoss(spec.multi_label, config.label_smoothing, shares)


def labelled_sampler(config: SupervisedConfig, train: Source, rows: int) -> Sampler:
    ids = {name: index for index, name in enumerate(train.label_counts.classes)}
    return Sampler(train, rows, config.seed, ids, config.augment.repeats, config.source.open_shards)


def augmenter(config: SupervisedConfig, spec: ModelSpec, runtime: Runtime) -> Augmenter:
    return Augmenter(config.augment, Normaliser(spec.mean, spec.std, runtime.device))


class Validator:
    def __init__(self, spec: ModelSpec, val: Source, runtime: Runtime, balance: bool) -> None:
        self.spec, self.val, self.runtime, self.balance = spec, val, runtime, balance
        self.ids = class_ids(val, spec.classes, spec.label_aliases())

    def measure(self, network: nn.Module) -> Metrics:
        return measure(Predictor(Model(self.spec, network), self.runtime), self.val, self.ids)

    def __call__(self, network: nn.Module) -> Validation:
        metrics = self.measure(network)
        headline = metrics.headline()
        score = (
            metrics.balanced_accuracy if self.balance and not self.spec.multi_label else next(iter(headline.values()))
        )
        unscored = {"val_unreadable": len(metrics.unreadable)} if metrics.unreadable else {}
        return Validation({**headline, "val_loss": metrics.loss, **unscored}, (score, -metrics.loss))
