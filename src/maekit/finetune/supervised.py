"""What fine-tuning and distillation share as methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from maekit.common.console import say
from maekit.common.errors import require, require_positive
from maekit.common.settings import EXECUTION, LOCATION, MAIN, Given
from maekit.data.augment.augmenter import AugmentConfig
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.content import checksums
from maekit.data.sources.labels import class_ids
from maekit.data.sources.source import Source
from maekit.finetune.inherited import Inheritance
from maekit.inference.calibration import can_calibrate, fit_scale, scale_head
from maekit.inference.estimates import Score, for_lineage, held_out_record, score_test_split, score_unseen
from maekit.inference.measure import measure, measure_scores
from maekit.inference.metrics import Metrics, with_interval
from maekit.models.spec import Model, ModelSpec
from maekit.objectives.classification import LabelLoss
from maekit.objectives.objective import Objective
from maekit.report.figures import classifier_report
from maekit.report.page import Report
from maekit.runtime.devices import Runtime
from maekit.training.config import TrainConfig
from maekit.training.inputs import Inputs
from maekit.training.method import Method, Unused, Validation
from maekit.training.run_folder import RunFolder

_FEWEST_TO_CHOOSE = 1000  # validation images. With fewer, the best of several scores is mostly luck
_MOST_MEMORISED = 200_000  # unlabelled images. A larger or a remote pool is not read just to find copies
_PICTURED = 40
T = TypeVar("T", bound=Objective)


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(TrainConfig):
    unlabeled: Given | None = field(default=None, metadata=MAIN | LOCATION)
    """More images to learn from, which a teacher labels, or in `classify` the model itself."""
    unlabeled_share: float = 0.75
    """The share of each batch that comes from --unlabeled."""
    unlabeled_count: int | None = None
    """Use only this many of the unlabelled images, to shorten a frozen model's one pass."""
    val_share: float = 0.1
    """The share of each class to hold out when there is no other validation data. 0 trains on everything."""
    score_test: bool = field(default=True, metadata=EXECUTION)
    """Score the final model on the test split of --data, if it has one."""
    calibrate: bool = True
    """Scale the head so that scores match how often they are right, given 30 held-out images. No label changes."""
    label_smoothing: float = 0.0
    """The share of each label's weight that is spread over all classes."""
    balance: bool = False
    """Make up for skewed class sizes, so that rare classes are predicted as readily as common ones."""
    multi_label: bool = False
    """Score each class on its own. It is implied when an image has several labels."""
    freeze_norms: bool = False
    """Keep the statistics in a CNN's batch norms as --init has them, which a few images would only disturb."""
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "unlabeled_count")
        require(0 < self.unlabeled_share < 1, "--unlabeled_share must be between 0 and 1.")
        require(0 <= self.val_share < 1, "--val_share must be at least 0 and below 1.")
        require(0 <= self.label_smoothing < 1, "--label_smoothing must be at least 0 and below 1.")


class SupervisedMethod(Method):
    """Trains a classifier, then calibrates it and scores it on images that it has not learnt from."""

    config: SupervisedConfig

    def __init__(self, config: SupervisedConfig, inputs: Inputs, runtime: Runtime) -> None:
        super().__init__(config, inputs, runtime)
        self.augment = config.augment
        self.scores: list[Score] = []
        self.was_cut = False  # by --unlabeled_count
        self.inheritance: Inheritance | None = None
        self.inherited_results: dict[str, float] = {}  # where every label had been learnt before this run

    @property
    def model(self) -> Model:
        return replace(super().model, trained_on=self.trained_on, held_out=held_out_record(self.scores))

    @property
    def trained_on(self) -> np.ndarray:
        own = [checksums(sampler.source) for sampler in self.samplers if sampler.class_ids]
        return np.unique(np.concatenate([self.learnt_before, *own]))

    @property
    def learnt_before(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.uint64), *(model.trained_on for model in self.earlier_models)])

    def open_labelled(self, data: str) -> Source:
        """The images to train on. It also sets `val`."""
        config, sources = self.config, self.inputs.sources
        train, self.val = sources.labelled(data, config.val, share=0)
        if self.val or not config.val_share:
            return train
        if np.isin(checksums(train), self.learnt_before).all():
            say("The starting weights or the teacher have learnt from all these labels, so none can be held out.")
        elif not self.plans_cross_validation(train):
            train, self.val = sources.hold_out(train, config.val_share)
        return train

    def open_unlabelled(self, text: str) -> Source:
        pool, count = self.inputs.sources.unlabelled(text), self.config.unlabeled_count
        self.was_cut = count is not None and pool.count > count
        return pool.sample(count or pool.count)

    def mixed_samplers(self, labelled: Source | None, unlabelled: Source | None) -> list[Sampler]:
        """Each batch holds labelled rows, then unlabelled ones."""
        config = self.config
        rows = min(config.batch_size, sum(source.count for source in (labelled, unlabelled) if source))
        labelled_rows = rows if labelled else 0
        if labelled and unlabelled:  # even, so that mixup never blends a labelled image with an unlabelled one
            require(rows >= 4, "With --unlabeled, --batch_size must be at least 4.")
            labelled_rows = 2 * min(rows // 2 - 1, max(1, round(rows * (1 - config.unlabeled_share) / 2)))
        shared = config.augment.repeats, config.source.open_shards
        samplers = []
        if labelled:
            samplers.append(Sampler(labelled, labelled_rows, config.seed, numbered_classes(labelled), *shared))
        if unlabelled:
            samplers.append(Sampler(unlabelled, rows - labelled_rows, config.seed + 1, None, *shared))
        return samplers

    def less_those_set_aside(self, pool: Source, teachers: Sequence[Model], classes: Sequence[str]) -> Source:
        """The unlabelled images to train on. It also sets `inheritance`, where no labels are held out."""
        if self.val:
            return self.less_copies(pool, self.val)
        if self.config.val_share:
            self.inheritance = Inheritance.of(teachers, classes, pool)
        return self.inheritance.rest if self.inheritance else pool

    def less_copies(self, pool: Source, scored: Source) -> Source:
        """A student that was taught an image that scores it would repeat its teacher there, and so score too well."""
        if pool.count > _MOST_MEMORISED or pool.shards[0].cache_share or self.inputs.sources.as_version_1:
            return pool
        shared = np.isin(checksums(pool), checksums(scored))
        return pool.select(~shared) if shared.any() and not shared.all() else pool

    def plans_cross_validation(self, train: Source) -> bool:
        return False

    def classifier_spec(self, spec: ModelSpec, classes: Sequence[str], multi_label: bool) -> ModelSpec:
        spec = replace(spec, classes=tuple(classes), multi_label=multi_label, pretraining=None)
        if self.val:  # to refuse unknown classes before training
            class_ids(self.val, spec.classes, spec.label_aliases())
        scored = [
            self.val.count if self.val else 0,
            self.config.score_test * self.inputs.sources.test_count(self.config.data),
        ]
        self.closing_images += sum(scored) + _PICTURED
        return spec

    def is_multi_label(self, train: Source | None) -> bool:
        return self.config.multi_label or any(source.label_counts.multi_label for source in (train, self.val) if source)

    def with_norms_frozen(self, objective: T) -> T:
        if self.config.freeze_norms and self.init:
            objective.frozen_norms = [each for each in objective.network.modules() if isinstance(each, nn.BatchNorm2d)]
        return objective

    def label_loss(self, spec: ModelSpec, train: Source | None) -> LabelLoss:
        shares = None
        if self.config.balance and train:
            shares = torch.tensor([train.label_counts.classes[name] / train.count for name in spec.classes])
        return LabelLoss(spec.multi_label, self.config.label_smoothing, shares)

    @property
    def val_chooses(self) -> bool:
        return self.val is not None and self.val.count >= _FEWEST_TO_CHOOSE

    def validate(self, network: nn.Module) -> Validation:
        assert self.val is not None
        metrics = self.measure(self.val, network)
        headline = metrics.headline()
        score = next(iter(headline.values()))
        if self.config.balance and not self.objective.spec.multi_label:
            score = metrics.balanced_accuracy
        unscored = {"val_unreadable": len(metrics.unreadable)} if metrics.unreadable else {}
        return Validation(
            {**headline, "val_loss": metrics.loss, **unscored},
            (score, -metrics.loss) if self.val_chooses else None,
            f"top1 {with_interval(metrics.results())} of {metrics.count:,}",
        )

    def measure(self, source: Source, network: nn.Module | None = None) -> Metrics:
        predictor = self.predictor(self.objective.network if network is None else network)
        with torch.compiler.set_stance("force_eager"):  # too little to repay compiling
            return measure(predictor, source)

    def finish(self, folder: RunFolder) -> None:
        if score := self.held_out_score(folder):
            score = replace(score, scored_on="unsure") if self._may_have_seen(score) else score
            self.scores.append(self._calibrated(score) if self.config.calibrate else score)
        else:
            self.inherit_score()
        if self.config.score_test:
            self.scores += score_test_split(self.inputs.sources, self.config.data, self.trained_on, self.measure)
        if self.config.val_share and not self.scores and not self.inherited_results:
            say("No labelled image was left to score the model on. `maekit evaluate` scores it on others.")

    def held_out_score(self, folder: RunFolder) -> Score | None:
        scored_on = "selection" if self.val_chooses else "validation"
        return score_unseen(self.val, scored_on, self.trained_on, self.measure) if self.val else None

    def inherit_score(self) -> None:
        """Where nothing was held out, set `inherited_results` if an earlier model's score says enough."""

    def _may_have_seen(self, score: Score) -> bool:
        """A checkpoint or a download does not say which images it has learnt from."""
        config, classes = self.config, sorted(self.objective.spec.classes)
        is_our_split = score.scored_on != "training" and not self.inputs.sources.validation(config.data, config.val)
        unknown = (sorted(model.spec.classes) for model in self.earlier_models if not len(model.trained_on))
        return is_our_split and classes in unknown

    def _calibrated(self, score: Score) -> Score:
        spec, metrics = self.objective.spec, score.metrics
        if not can_calibrate(metrics.sample, score.scored_on):
            return score
        scale = self.runtime.on_first(lambda: fit_scale(metrics.sample, spec.multi_label))
        scale_head(self.objective.network, scale)
        say(f"Calibrated the scores on {len(metrics.sample):,} held-out images, at a temperature of {1 / scale:.2f}.")
        if self.val and len(metrics.sample) < metrics.count:
            return replace(score, metrics=self.measure(score.source))
        scaled = measure_scores(metrics.sample.scaled(scale), spec, score.source, self.runtime)
        return replace(score, metrics=replace(scaled, unreadable=metrics.unreadable))

    def report(self, folder: RunFolder) -> Report:
        return classifier_report(self.predictor(self.objective.network), self.samplers[-1].source, self.scores)

    def lineage(self) -> dict[str, Any]:
        entry = for_lineage(self.scores)
        if self.inherited_results:
            results = self.inherited_results
            entry |= {"validation_images": results["count"], "results": results, "scored_on": "teacher"}
        return entry

    def unused_settings(self) -> Unused:
        config = self.config
        if not self.objective.frozen_norms:
            yield "freeze_norms", "it is for batch norms that come from --init, and are not frozen already"
        if not self.was_cut:
            yield "unlabeled_count", "there are not more unlabelled images than that"
        if len(self.samplers) == 1:
            yield "unlabeled_share", "it needs both labelled --data and --unlabeled"
        if not config.augment.operations:
            yield "augment.magnitude", "RandAugment is off, as --augment.operations is 0"
        if self.inputs.sources.validation(config.data, config.val):
            yield "val_share", "there are validation images already"
        elif not self.val and any(
            np.isin(checksums(each.source), self.learnt_before).all() for each in self.samplers if each.class_ids
        ):
            yield "val_share", "every label has been learnt from already"


def numbered_classes(source: Source) -> dict[str, int]:
    return {name: index for index, name in enumerate(source.label_counts.classes)}
