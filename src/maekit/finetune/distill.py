"""The `distill` stage: a student learns from labels and from a teacher."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from maekit.common.console import say, show_table
from maekit.common.errors import MaekitError, require, require_positive
from maekit.common.settings import LOCATION, MAIN
from maekit.data.batch import Batch
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.source import Source
from maekit.data.sources.sources import TRAINING, UNLABELLED
from maekit.finetune.comparison import compare
from maekit.finetune.supervised import SupervisedConfig, SupervisedMethod, numbered_classes
from maekit.models.load import load_model, require_classifier
from maekit.models.spec import ModelSpec, build, distilled_architecture, vit_architecture, vit_shape
from maekit.objectives.distillation import Distillation, TeacherLoss
from maekit.report.page import Report
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.method import Unused
from maekit.training.run_folder import RunFolder
from maekit.training.stage import Stage
from maekit.training.state import TrainState
from maekit.training.teacher import Teacher
from maekit.training.teacher_cache import CacheConfig, open_cache


@dataclass(frozen=True, kw_only=True)
class DistillConfig(SupervisedConfig):
    """Train a student from a teacher, on labelled images, unlabelled ones or both."""

    teacher: str | None = field(default=None, metadata=MAIN | LOCATION)
    """A classifier: a run folder, a model folder, a checkpoint file or a Hub id."""
    unlabeled: str | None = field(default=None, metadata=MAIN | LOCATION)
    """Images that only the teacher labels."""
    unlabeled_share: float = 0.75
    """The share of each batch that comes from --unlabeled."""
    loss: TeacherLoss = "hard"
    """`hard` learns the teacher's top class, and `soft` all its scores."""
    alpha: float = 0.5
    """The weight of the teacher's loss. The labels' has the rest."""
    temperature: float = 1.0
    """Softens both models' scores in the soft loss."""
    cache: CacheConfig = field(default_factory=CacheConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "temperature")
        require(0 < self.unlabeled_share < 1, "--unlabeled_share must be between 0 and 1.")
        require(0 <= self.alpha <= 1, "--alpha must be from 0 to 1.")

    def default_recipe(self, inputs: Inputs) -> str:
        return "tiny32" if inputs.are_thumbnails(self.first_source(inputs), self.init) else "few_images"

    def first_source(self, inputs: Inputs) -> Source:
        if (images := self.unlabeled if self.data is None else self.data) is None:
            raise MaekitError("Name labelled images with --data, unlabelled ones with --unlabeled, or both.")
        return inputs.sources.open(images, UNLABELLED if self.data is None else TRAINING)


class Distill(SupervisedMethod):
    """Each batch holds labelled rows, then unlabelled ones, and carries the teacher's logits for all of them."""

    config: DistillConfig
    objective: Distillation

    def __init__(self, config: DistillConfig, inputs: Inputs, runtime: Runtime) -> None:
        super().__init__(config, inputs, runtime)
        if config.teacher is None:
            raise MaekitError("Name a trained classifier with --teacher.")
        teacher = inputs.model(config.teacher) if config.teacher == config.init else load_model(config.teacher)
        require_classifier(teacher, config.teacher)
        self.earlier_models.append(teacher)
        labelled, unlabelled = self._open_sources()
        self.samplers = self._samplers(labelled, unlabelled)
        batch_size = sum(sampler.rows for sampler in self.samplers)
        labelled_share = self.samplers[0].rows / batch_size if labelled else 0.0

        require(
            teacher.spec.multi_label or not self.is_multi_label(labelled),
            f"The data or --multi_label asks for several labels per image, but the teacher {config.teacher} gives one.",
        )
        classes = list(labelled.label_counts.classes) if labelled else teacher.spec.classes
        spec = self.classifier_spec(_student(self.backbone(teacher)), classes, teacher.spec.multi_label)
        model = self.starting_model(spec)
        label_loss = self.label_loss(spec, labelled)
        alpha = config.alpha if labelled or spec.is_distilled else 0.5  # else it would only change the rounding
        self.objective = Distillation(model, label_loss, config.loss, alpha, config.temperature, labelled_share)
        self.teacher = Teacher(teacher, classes, spec.preprocessing, runtime)

        self.cache = None
        if config.cache.views:
            self.cache = open_cache(self, config.cache, self.teacher)
            self.replayed_steps = math.ceil(config.cache.views * self.samplers[-1].steps_per_epoch)

    def prepare(self, batch: Batch, state: TrainState) -> Batch:
        batch = self.augmenter(batch)
        if self.cache is None:
            logits = self.teacher(batch.images)
        elif (cached := self.cache.read(batch)) is not None:
            logits = cached
        else:
            logits = self.cache.write(batch, self.teacher(batch.images))
        return replace(batch, teacher_logits=logits)

    def report(self, folder: RunFolder) -> Report:
        if self.cache:
            self.cache.store_arrived(wait=True)
            say(f"The teacher ran on {self.cache.misses:,} batches, and the cache gave {self.cache.hits:,}.")
        student = self.predictor(self.objective.network)
        table = compare(self.teacher, student, self.samplers[-1].source, next(iter(self.scores), None))
        show_table(table[0], table[1:])
        return replace(super().report(folder), tables={"Teacher and student": table})

    def unused_settings(self) -> Unused:
        yield from super().unused_settings()
        config, spec = self.config, self.objective.spec
        if len(self.samplers) == 1:
            yield "unlabeled_share", "it needs both labelled --data and --unlabeled"
        if not self.objective.labelled_share:
            for name in ("val_share", "label_smoothing", "balance"):
                yield name, "no image that is trained on has a label"
            if not spec.is_distilled:
                yield "alpha", "without labels, the student's one head learns from the teacher alone"
        elif config.alpha == 1:
            yield "label_smoothing", "--alpha 1 leaves out the labels"
        elif config.alpha == 0:
            for name in ("loss", "temperature"):
                yield name, "--alpha 0 leaves out the teacher"
        if spec.multi_label:
            yield "multi_label", "the student is multi-label because its teacher is"
        if config.loss == "hard":
            yield "temperature", "it is for --loss soft"
        if config.loss == "hard" or spec.multi_label:
            yield "cache.top_k", "every score that the loss reads is kept"
        if not self.cache:
            for name in ("cache.top_k", "cache.folder"):
                yield name, "there is no cache without --cache.views"

    def summary(self) -> dict[str, str]:
        config = self.config
        text = f"{config.teacher}, {config.loss} loss, {1 - self.objective.labelled_share:.0%} of each batch unlabelled"
        return {"teacher": f"{text}, {config.cache.views} cached view(s) per image" if self.cache else text}

    def identity(self) -> dict[str, str]:
        return {"the teacher": self.teacher.checksum}

    def lineage(self) -> dict[str, Any]:
        spec = self.teacher.predictor.model.spec
        teacher = {"architecture": spec.architecture, "base_model": spec.base_model, "license": spec.license}
        return super().lineage() | {"teacher": teacher, "loss": self.config.loss}

    def _open_sources(self) -> tuple[Source | None, Source | None]:
        """Labelled and unlabelled images. It also sets `val`."""
        config, sources = self.config, self.inputs.sources
        unlabelled = None if config.unlabeled is None else sources.open(config.unlabeled, UNLABELLED)
        first = config.first_source(self.inputs)
        if unlabelled is None and not first.label_counts.labelled and not first.label_problem:
            unlabelled = first
        elif config.data is not None:
            return self.open_labelled(config.data), unlabelled
        val = sources.validation(None, config.val)
        self.val = val and sources.with_labels(val)
        return None, unlabelled

    def _samplers(self, labelled: Source | None, unlabelled: Source | None) -> list[Sampler]:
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


def _student(spec: ModelSpec) -> ModelSpec:
    """A plain ViT becomes a DeiT of the same shape with a distillation token. Others stay as they are."""
    if not spec.is_plain_vit:
        return spec
    with torch.device("meta"):
        _, shape = vit_architecture(*vit_shape(build(spec)))
    return replace(
        spec, architecture=distilled_architecture(shape["embed_dim"]), args=spec.args_without_pooling | shape
    )


distill = Stage("distill", DistillConfig, Distill)

if __name__ == "__main__":
    distill.main()
