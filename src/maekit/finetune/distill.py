"""The `distill` stage: a student learns from labels and from a teacher."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from maekit.common.console import say, show_table
from maekit.common.errors import MaekitError, require, require_positive
from maekit.common.settings import LOCATION, MAIN, Given
from maekit.data.batch import Batch
from maekit.data.sources.source import Source, joined
from maekit.data.sources.sources import TRAINING, UNLABELLED
from maekit.finetune.comparison import COMPARED_IMAGES, compare
from maekit.finetune.inherited import LogitsAt
from maekit.finetune.supervised import SupervisedConfig, SupervisedMethod
from maekit.inference.scores import as_logits, probabilities
from maekit.models.load import require_classifier
from maekit.models.spec import ModelSpec, build, distilled_architecture, vit_architecture, vit_shape
from maekit.objectives.distillation import Distillation, TeacherLoss
from maekit.report.page import Report
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.method import Unused
from maekit.training.run_folder import RunFolder
from maekit.training.stage import Stage
from maekit.training.state import TrainState
from maekit.training.teacher import Teacher, share_that_fits
from maekit.training.teacher_cache import CacheConfig, open_cache


@dataclass(frozen=True, kw_only=True)
class DistillConfig(SupervisedConfig):
    """Train a student from a teacher, on labelled images, unlabelled ones or both."""

    teacher: Given | None = field(default=None, metadata=MAIN | LOCATION)
    """A classifier: a run folder, a model folder, a checkpoint file or a Hub id."""
    second_teacher: Given | None = field(default=None, metadata=LOCATION)
    """Another classifier. The student learns the mean of the two's logits."""
    teacher_once: bool = False
    """Run the teacher once on each image, and use its scores for every view. It suits short runs."""
    distill_token: bool = True
    """Give a plain ViT DeiT's second token and head for the teacher's loss. Without it, one head learns both losses."""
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
        require(not (self.teacher_once and self.cache.views), "--cache.views needs --teacher_once false.")
        require(0 <= self.alpha <= 1, "--alpha must be from 0 to 1.")

    def default_recipe(self, inputs: Inputs) -> str:
        if self.init and not self.cache.views and (student := inputs.model(self.init).spec).is_published:
            return published_recipe(student)
        if self.teacher and not (self.init or self.backbone or self.cache.views):
            teacher = inputs.model(self.teacher).spec
            if teacher.is_published and (teacher.base_model or teacher.lineage):  # not just any checkpoint
                return "published"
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
        names = [name for name in (config.teacher, config.second_teacher) if name is not None]
        models = [require_classifier(inputs.model(name), name) for name in names]
        self.earlier_models += models
        teacher = models[0]
        labelled, unlabelled = self._open_sources()
        require(
            all(model.spec.multi_label == teacher.spec.multi_label for model in models),
            "One teacher gives several labels per image, and the other one.",
        )
        require(
            teacher.spec.multi_label or not self.is_multi_label(labelled),
            f"The data or --multi_label asks for several labels per image, but the teacher {config.teacher} gives one.",
        )
        classes = list(labelled.label_counts.classes) if labelled else teacher.spec.classes
        if unlabelled:
            unlabelled = self.less_those_set_aside(unlabelled, models, classes)
        self.samplers = self.mixed_samplers(labelled, unlabelled)
        labelled_share = self.samplers[0].rows / sum(sampler.rows for sampler in self.samplers) if labelled else 0.0

        spec = self.backbone(teacher)
        self.could_have_token = spec.is_plain_vit
        spec = _with_token(spec) if config.distill_token and spec.is_plain_vit else spec
        spec = self.classifier_spec(spec, classes, teacher.spec.multi_label)
        model = self.starting_model(spec)
        label_loss = self.label_loss(spec, labelled)
        alpha = config.alpha if labelled or spec.is_distilled else 0.5  # else it would only change the rounding
        objective = Distillation(model, label_loss, config.loss, alpha, config.temperature, labelled_share)
        self.objective = self.with_norms_frozen(objective)
        self.teachers = [Teacher(each, classes, spec.preprocessing, runtime) for each in models]
        self.closing_images += 2 * COMPARED_IMAGES

        self.cache = None
        if config.cache.views:
            self.cache = open_cache(self, config.cache, self.teachers)
            self.replayed_steps = math.ceil(config.cache.views * self.samplers[-1].steps_per_epoch)

    def start(self) -> None:
        if self.config.teacher_once:
            images = joined("the images", [each.source for each in self.samplers])
            if self.config.is_timed and self.config.unlabeled_count is None:
                self.runtime.on_first(lambda: self._require_time_for(images))
            self._logits_at = self._teacher_logits_of(images)
        # The end needs these, when --minutes has no time left for them.
        for source in filter(None, [self.inheritance.aside if self.inheritance else None, self.val]):
            self._teacher_logits_of(source)

    def _require_time_for(self, images: Source) -> None:
        share, problem = share_that_fits(self.teachers, images, self.config.minutes or 0)
        require(
            share == 1, f"{problem} Raise --minutes, or add --unlabeled_count {max(1, int(images.count * share / 2))}."
        )

    def prepare(self, batch: Batch, state: TrainState) -> Batch:
        if self.config.teacher_once:
            return self._augmented_with_scores(batch, self._logits_at(batch.positions))
        batch = self.augmenter(batch)
        logits = self.cache.read(batch) if self.cache else None
        if logits is None:
            logits = _mean([teacher(batch.images) for teacher in self.teachers])
            logits = self.cache.write(batch, logits) if self.cache else logits
        return replace(batch, teacher_logits=logits)

    def _augmented_with_scores(self, batch: Batch, logits: Tensor) -> Batch:
        """The scores go in beside the targets, so that mixup blends them too."""
        multi_label = self.objective.spec.multi_label
        both = torch.cat([batch.targets.float(), probabilities(logits, multi_label)], dim=1)
        batch = self.augmenter(replace(batch, targets=both))
        targets, scores = batch.targets.chunk(2, dim=1)
        return replace(batch, targets=targets, teacher_logits=as_logits(scores, multi_label))

    def _teacher_logits_of(self, source: Source) -> LogitsAt:
        lookups = [teacher.logits_of(source) for teacher in self.teachers]
        return lambda positions: _mean([lookup(positions) for lookup in lookups])

    def inherit_score(self) -> None:
        if inheritance := self.inheritance:
            student, teacher_logits = self.predictor(self.objective.network), self._teacher_logits_of(inheritance.aside)
            self.inherited_results = inheritance.results(student, teacher_logits, self.config.calibrate)

    def report(self, folder: RunFolder) -> Report:
        if self.cache:
            self.cache.store_arrived(wait=True)
            say(f"The teacher ran on {self.cache.misses:,} batches, and the cache gave {self.cache.hits:,}.")
        source = self.inheritance.aside if self.inheritance else self.samplers[-1].source.sample(COMPARED_IMAGES)
        source = self.scores[0].source if self.val else source
        student = self.predictor(self.objective.network)
        table = compare(self.teachers, self._teacher_logits_of(source), student, source, bool(self.val))
        show_table(table[0], table[1:])
        return replace(super().report(folder), tables={"Teacher and student": table})

    def unused_settings(self) -> Unused:
        yield from super().unused_settings()
        config, spec = self.config, self.objective.spec
        if not self.could_have_token:
            yield "distill_token", "it is for a plain ViT"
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
        names = " and ".join(filter(None, [config.teacher, config.second_teacher]))
        names += ", once for each image" if config.teacher_once else ""
        text = f"{names}, {config.loss} loss, {1 - self.objective.labelled_share:.0%} of each batch unlabelled"
        return {"teacher": f"{text}, {config.cache.views} cached view(s) per image" if self.cache else text}

    def identity(self) -> dict[str, str]:
        return {"the teacher": "+".join(teacher.checksum for teacher in self.teachers)}

    def lineage(self) -> dict[str, Any]:
        teachers = {
            name: each.credit() for name, each in zip(("teacher", "second_teacher"), self.teachers, strict=False)
        }
        return super().lineage() | teachers | {"loss": self.config.loss, "teacher_once": self.config.teacher_once}

    def _open_sources(self) -> tuple[Source | None, Source | None]:
        """Labelled and unlabelled images. It also sets `val`."""
        config, sources = self.config, self.inputs.sources
        unlabelled = None if config.unlabeled is None else self.open_unlabelled(config.unlabeled)
        first = config.first_source(self.inputs)
        if unlabelled is None and not first.label_counts.labelled and not first.label_problem:
            unlabelled = self.open_unlabelled(str(config.data))
        elif config.data is not None:
            return self.open_labelled(config.data), unlabelled
        val = sources.validation(None, config.val)
        self.val = val and sources.with_labels(val)
        return None, unlabelled


def published_recipe(student: ModelSpec) -> str:
    return "published_dino" if student.is_dinov2 else "published"


def _mean(logits: list[Tensor]) -> Tensor:
    return logits[0] if len(logits) == 1 else torch.stack(logits).mean(dim=0)


def _with_token(spec: ModelSpec) -> ModelSpec:
    """A DeiT of the same shape as a plain ViT."""
    with torch.device("meta"):
        _, shape = vit_architecture(*vit_shape(build(spec)))
    return replace(
        spec, architecture=distilled_architecture(shape["embed_dim"]), args=spec.args_without_pooling | shape
    )


distill = Stage("distill", DistillConfig, Distill)

if __name__ == "__main__":
    distill.main()
