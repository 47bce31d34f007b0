"""The settings of `classify`, and its plain method: learning from the labels alone."""

import copy
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from maekit.common.errors import MaekitError, require
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.source import Source
from maekit.finetune.cross_validation import cross_validate, plan_folds
from maekit.finetune.supervised import SupervisedConfig, SupervisedMethod, numbered_classes
from maekit.inference.estimates import Score
from maekit.inference.measure import measure_scores
from maekit.inference.scores import Scores
from maekit.models.spec import Model, ModelSpec
from maekit.objectives.classification import Classification, LabelLoss, LinearProbe
from maekit.objectives.objective import Objective
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.method import Unused
from maekit.training.run_folder import RunFolder

FEW_LABELS = 2000  # with more, a tenth can be spared, and is enough for a score
ONE_LABEL_ONLY = "--unlabeled needs one label per image. `maekit distill` takes several."
_MANY_IMAGES, _MOST_PROBED = 10_000, 100_000


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(SupervisedConfig):
    """Fine-tune a backbone to your classes, or train one from scratch."""

    pool: Literal["avg", "token"] | None = None
    """What a ViT's head reads. By default the mean of the patches if --init has no head, else as the model has it."""
    freeze_backbone: bool = False
    """Train only the head. With --epochs 0 it is a linear probe, on cached features."""
    folds: int | None = None
    """With under 2,000 labels and no validation images, train on them all, and cross-validate in this many folds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.folds is None or self.folds >= 2, "--folds must be at least 2, or null to hold images out.")

    @property
    def takes_no_steps(self) -> bool:
        return self.freeze_backbone and self.epochs == 0 and not self.steps

    def default_recipe(self, inputs: Inputs) -> str:
        source = self.first_source(inputs)
        labels = source.label_counts.labelled
        if self.init and self.freeze_backbone:
            return "frozen_probe" if labels < _MOST_PROBED else "frozen"
        if inputs.are_thumbnails(source, self.init):
            return self._recipe_for_thumbnails(inputs)
        if not self.init:
            return "from_scratch"
        spec, name = inputs.model(self.init).spec, "published" if self.unlabeled is None else "self_training"
        if spec.is_published and spec.is_dinov2:
            return f"{name}_dino"
        if labels >= _MANY_IMAGES:
            return "many_images"
        return name if spec.is_published else "few_images"

    def _recipe_for_thumbnails(self, inputs: Inputs) -> str:
        if self.init:
            return "tiny32_swin" if inputs.model(self.init).spec.is_swin else "tiny32"
        describes_a_model = self.backbone or self.backbone_args or self.patch_size or self.pool or self.early_sizes
        return "tiny32_plain" if describes_a_model else "small_cnn"

    def first_source(self, inputs: Inputs) -> Source:
        return inputs.sources.open(self.required_data())

    def required_data(self) -> str:
        if self.data is None:
            raise MaekitError("Name the labelled images with --data. `--data digits` tries the embedded ones.")
        return self.data


class FromLabels(SupervisedMethod):
    """Gives the backbone a head for the data's classes, and trains all of it or only the head."""

    config: ClassifyConfig

    def __init__(self, config: ClassifyConfig, inputs: Inputs, runtime: Runtime) -> None:
        super().__init__(config, inputs, runtime)
        require(config.init or not config.freeze_backbone, "--freeze_backbone needs trained weights from --init.")
        self.folds: list[np.ndarray] = []
        self.train = self.open_labelled(config.required_data())
        self.samplers = self.new_samplers()

        spec = self.backbone()
        if spec.is_plain_vit and (pool := self._pool()):
            spec = replace(spec, args=spec.args | {"global_pool": pool})
        spec = self.classifier_spec(spec, list(self.train.label_counts.classes), self.is_multi_label(self.train))
        self.objective = self._starting_objective(spec)

    def new_samplers(self) -> list[Sampler]:
        return [self.sampler(self.train, numbered_classes(self.train), self.config.augment.repeats)]

    def new_objective(self, model: Model, label_loss: LabelLoss) -> Objective:
        if self.config.freeze_backbone:
            return LinearProbe(model, label_loss)
        return self.with_norms_frozen(Classification(model, label_loss))

    def plans_cross_validation(self, train: Source) -> bool:
        config = self.config
        if config.folds and train.count < FEW_LABELS:
            self.folds = plan_folds(train, config.folds, self.learnt_before)
            has_full_length = not config.is_timed and (config.steps or config.unlabeled)
            self.further_training = sum(1.0 if has_full_length else float(np.mean(~held)) for held in self.folds)
        return bool(self.folds)

    def held_out_score(self, folder: RunFolder) -> Score | None:
        if not self.folds:
            return super().held_out_score(folder)
        metrics = measure_scores(self.cross_validated(folder), self.objective.spec, self.train, self.runtime)
        return Score("cross-validation", self.train, metrics)

    def cross_validated(self, folder: RunFolder) -> Scores:
        return cross_validate(self, self.train, self.folds, self._on_part, folder)

    def summary(self) -> dict[str, str]:
        return {"score": f"by cross-validation, in {len(self.folds)} further run(s)"} if self.folds else {}

    def unused_settings(self) -> Unused:
        yield from super().unused_settings()
        if not self.objective.spec.is_plain_vit:
            yield "pool", "it is for a plain ViT"
        if not self.folds:
            yield "folds", "it is for under 2,000 labels without validation images"
        if self.config.freeze_backbone:
            for name in ("drop_path", "skip_dropped_paths", "optim.layer_decay", "activation_checkpointing"):
                yield name, "the backbone is frozen"

    def _on_part(self, train: Source) -> Self:
        """This run from its beginning, with only some of the labels."""
        part = copy.copy(self)
        part.train = train
        part.is_trial = True
        part.samplers = part.new_samplers()
        part.objective = part._starting_objective(self.objective.spec)
        return part

    def _starting_objective(self, spec: ModelSpec) -> Objective:
        model = self.starting_model(spec, keep_head=not self.config.freeze_backbone)
        return self.new_objective(model, self.label_loss(spec, self.train))

    def _pool(self) -> str | None:
        """An encoder's class token was never trained to sum up the image."""
        from_encoder = self.init and not self.init.spec.classes and not self.config.freeze_backbone
        return self.config.pool or ("avg" if from_encoder else None)
