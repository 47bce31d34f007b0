"""The `distill` stage: a student learns from labels and from a teacher."""

import math
from dataclasses import dataclass, field, replace

import torch

from maekit.cli.command import Command
from maekit.common.console import say, show_table
from maekit.common.errors import MaekitError, require, require_positive
from maekit.data.batch import Batch
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.discover import EVALUATION, TRAINING, UNLABELLED, open_labelled, open_source
from maekit.data.sources.labels import labelled_part
from maekit.data.sources.source import Source
from maekit.finetune import supervised
from maekit.finetune.comparison import compare
from maekit.inference.predictor import Predictor
from maekit.models.load import load_classifier
from maekit.models.spec import ModelSpec, build, distilled_architecture, vit_architecture, vit_shape
from maekit.objectives.distillation import Distillation, TeacherLoss
from maekit.report.figures import classifier_findings
from maekit.report.page import Report
from maekit.runtime.devices import start_runtime
from maekit.training.backbone import starting_model, suits_tiny32
from maekit.training.method import Plan, fitted_batch_size
from maekit.training.run import fit
from maekit.training.run_folder import RunFolder
from maekit.training.teacher import Teacher
from maekit.training.teacher_cache import CacheConfig, open_cache


@dataclass(frozen=True, kw_only=True)
class DistillConfig(supervised.SupervisedConfig):
    """Train a student from a teacher, on labelled images, unlabelled ones or both."""

    teacher: str | None = None
    """A classifier: a run folder, a model folder, a checkpoint file or a Hub id."""
    unlabeled: str | None = None
    """Images that only the teacher labels."""
    unlabeled_share: float = 0.75
    """Their share of each batch."""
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

    def default_recipe(self) -> str:
        return "tiny32" if suits_tiny32(self, _any_source(self)) else "few_images"


def run(config: DistillConfig) -> RunFolder:
    runtime, teacher_name = start_runtime(config), _teacher_name(config)
    train, unlabelled, val = _open_sources(config)
    teacher_model = load_classifier(teacher_name)
    classes = list(train.label_counts.classes) if train else teacher_model.spec.classes
    multi_label = teacher_model.spec.multi_label
    require(
        multi_label or not supervised.is_multi_label(config, train, val),
        f"The data has several labels per image, but the teacher {teacher_name} gives one.",
    )
    start = starting_model(config, lambda spec, _: supervised.with_head(_student(spec), classes, multi_label, None))
    model, spec = start.model, start.model.spec
    augment = supervised.augmenter(config, spec, runtime)
    teacher = Teacher(teacher_model, classes, augment.normaliser, runtime)

    samplers = _streams(config, train, unlabelled)
    batch_size = sum(sampler.rows for sampler in samplers)
    steps_per_epoch = samplers[-1].source.count / samplers[-1].rows
    labelled_share = samplers[0].rows / batch_size if train else 0.0
    label_loss = supervised.label_loss(config, spec, train)
    objective = Distillation(model.network, label_loss, config.loss, config.alpha, config.temperature, labelled_share)
    cache = open_cache(config, config.cache, runtime, spec, samplers, teacher) if config.cache.views else None
    validator = supervised.Validator(spec, val, runtime, config.balance) if val else None

    def prepare(batch: Batch) -> Batch:
        batch = augment(batch)
        logits = cache.read(batch) if cache else None
        if logits is None:
            logits = cache.write(batch, teacher(batch.images)) if cache else teacher(batch.images)
        return replace(batch, teacher_logits=logits)

    def conclude(_: RunFolder) -> Report:
        if cache:
            say(f"The teacher ran on {cache.misses:,} batches, and the cache gave {cache.hits:,}.")
        student, shown = Predictor(model, runtime), val or samplers[-1].source
        metrics = validator.measure(model.network) if validator else None
        table = compare(teacher, student, shown, metrics)
        show_table(table[0], table[1:])
        return replace(classifier_findings(student, shown, metrics), tables={"Teacher and student": table})

    taught_by = {name: getattr(teacher_model.spec, name) for name in ("architecture", "base_model", "license")}
    description = f"{teacher_name}, {config.loss} loss, {1 - labelled_share:.0%} of each batch unlabelled"
    plan = Plan(
        stage="distill",
        start=start,
        objective=objective,
        samplers=samplers,
        prepare=prepare,
        conclude=conclude,
        val=val,
        validate=validator,
        steps_per_epoch=steps_per_epoch,
        replayed_steps=math.ceil(config.cache.views * steps_per_epoch) if config.cache.views else None,
        identity={"the teacher": teacher.checksum},
        summary={"teacher": description + (f", {config.cache.views} cached view(s) per image" if cache else "")},
        lineage={"teacher": taught_by, "loss": config.loss},
    )
    return fit(config, runtime, plan)


def _teacher_name(config: DistillConfig) -> str:
    if config.teacher is None:
        raise MaekitError("Name a trained classifier with --teacher.")
    return config.teacher


def _any_source(config: DistillConfig) -> Source:
    if (images := config.unlabeled if config.data is None else config.data) is None:
        raise MaekitError("Name labelled images with --data, unlabelled ones with --unlabeled, or both.")
    return open_source(images, config.source, UNLABELLED if config.data is None else TRAINING)


def _open_sources(config: DistillConfig) -> tuple[Source | None, Source | None, Source | None]:
    """Labelled, unlabelled and validation images."""
    unlabelled = None if config.unlabeled is None else open_source(config.unlabeled, config.source, UNLABELLED)
    if unlabelled is None and not (only := _any_source(config)).label_counts.labelled:
        unlabelled = only
    elif config.data is not None:
        train, val = open_labelled(config.data, config.val, config.source, config.val_share)
        return train, unlabelled, val
    val = None if config.val is None else labelled_part(open_source(config.val, config.source, EVALUATION))
    return None, unlabelled, val


def _student(spec: ModelSpec) -> ModelSpec:
    """A plain ViT becomes a DeiT of the same shape with a distillation token. Others stay as they are."""
    if not spec.is_plain_vit:
        return spec
    with torch.device("meta"):
        _, shape = vit_architecture(*vit_shape(build(spec)))
    return replace(
        spec, architecture=distilled_architecture(shape["embed_dim"]), args=spec.args_without_pooling | shape
    )


def _streams(config: DistillConfig, train: Source | None, unlabelled: Source | None) -> list[Sampler]:
    rows = fitted_batch_size(config, sum(source.count for source in (train, unlabelled) if source))
    labelled_rows = rows if train else 0
    if train and unlabelled:  # even, so that mixup never blends a labelled image with an unlabelled one
        require(rows >= 4, "With --unlabeled, --batch_size must be at least 4.")
        labelled_rows = 2 * min(rows // 2 - 1, max(1, round(rows * (1 - config.unlabeled_share) / 2)))
    samplers = [supervised.labelled_sampler(config, train, labelled_rows)] if train else []
    if unlabelled:
        repeats, lanes = config.augment.repeats, config.source.open_shards
        samplers.append(Sampler(unlabelled, rows - labelled_rows, config.seed + 1, None, repeats, lanes))
    return samplers


distill = Command("distill", DistillConfig, run)

if __name__ == "__main__":
    distill.main()
