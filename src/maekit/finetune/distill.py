"""The `distill` stage: a student learns from labels and from a teacher."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch

from maekit.apply.inference import Inference
from maekit.batch import Batch
from maekit.console import say, show_table
from maekit.data.discover import EVALUATION, open_labelled, open_source
from maekit.data.labels import labelled_part
from maekit.data.source import Source
from maekit.data.stream import Stream
from maekit.engine.devices import Runtime, start
from maekit.engine.memory import keeps_pairs
from maekit.engine.run_folder import RunFolder
from maekit.errors import MaekitError, require
from maekit.files import cache_folder, digest
from maekit.finetune.comparison import compare
from maekit.finetune.teacher import CacheConfig, OutputCache, Teacher
from maekit.models.load import load_classifier
from maekit.models.spec import DISTILLED_DEIT, ModelSpec, build, vit_architecture, vit_shape
from maekit.objectives.distillation import Distillation, TeacherLoss
from maekit.report.page import Findings
from maekit.stage import Stage
from maekit.training import supervised
from maekit.training.backbone import starting_model, weights_checksum
from maekit.training.config import has_small_images
from maekit.training.findings import classifier_findings
from maekit.training.fit import Plan, fit, fitted_batch_size

_CACHE_VERSION = 1  # raise it with any change to sample order, crops or augmentation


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
        self.require_positive("temperature")
        require(0 < self.unlabeled_share < 1, "--unlabeled_share must be between 0 and 1.")
        require(0 <= self.alpha <= 1, "--alpha must be from 0 to 1.")

    def default_recipe(self) -> str:
        return "tiny32" if has_small_images(open_source(_inputs(self)[1], self.source)) else "few_images"


def run(config: DistillConfig) -> RunFolder:
    runtime, teacher_name = start(config), _inputs(config)[0]
    train, unlabelled, val = _open_sources(config)
    teacher_model = load_classifier(teacher_name)
    classes = list(train.census.classes) if train else teacher_model.spec.classes
    multi_label = teacher_model.spec.multi_label
    require(
        multi_label or not supervised.is_multi_label(config, train, val),
        f"The data has several labels per image, but the teacher {teacher_name} gives one.",
    )
    begin = starting_model(config, lambda spec, _: supervised.with_head(_student(spec), classes, multi_label, None))
    model, spec = begin.model, begin.model.spec
    supervised.quieten_new_head(model.network, begin.init, classes)
    augment = supervised.augmenter(config, spec, runtime)
    teacher = Teacher(teacher_model, classes, augment.normaliser, runtime)
    teacher_checksum = weights_checksum(teacher_model.network)

    streams = _streams(config, train, unlabelled)
    batch_size = sum(stream.rows for stream in streams)
    steps_per_epoch = streams[-1].source.count / streams[-1].rows
    labelled_share = streams[0].rows / batch_size if train else 0.0
    label_loss = supervised.label_loss(config, spec, train)
    objective = Distillation(model.network, label_loss, config.loss, config.alpha, config.temperature, labelled_share)
    cache = config.cache.views and _open_cache(config, runtime, spec, streams, teacher, teacher_checksum)
    validator = supervised.Validator(spec, val, runtime, config.balance) if val else None

    def prepare(batch: Batch) -> Batch:
        batch = augment(batch)
        logits = cache.read(batch) if cache else None
        if logits is None:
            logits = cache.write(batch, teacher(batch.images)) if cache else teacher(batch.images)
        return replace(batch, teacher_logits=logits)

    def conclude(_: RunFolder) -> Findings:
        if cache:
            say(f"The cache gave {cache.hits:,} of {cache.hits + cache.misses:,} batches of teacher outputs.")
        student, shown = Inference(model, runtime), val or streams[-1].source
        metrics = validator.measure(model.network) if validator else None
        table = compare(teacher, student, shown, metrics)
        show_table(table[0], table[1:])
        return replace(classifier_findings(student, shown, metrics), tables={"Teacher and student": table})

    taught_by = {name: getattr(teacher_model.spec, name) for name in ("architecture", "base_model", "license")}
    description = f"{teacher_name}, {config.loss} loss, {1 - labelled_share:.0%} of each batch unlabelled"
    plan = Plan(
        "distill",
        begin,
        objective,
        streams,
        prepare,
        conclude,
        val,
        validator,
        steps_per_epoch,
        config.cache.views and math.ceil(config.cache.views * steps_per_epoch),
        identity={"the teacher": teacher_checksum},
        summary={"teacher": description + (f", {config.cache.views} cached view(s) per image" if cache else "")},
        lineage={"teacher": taught_by, "loss": config.loss},
    )
    return fit(config, runtime, plan)


def _inputs(config: DistillConfig) -> tuple[str, str]:
    """The teacher, and one of the sources."""
    if config.teacher is None:
        raise MaekitError("Name a trained classifier with --teacher.")
    if (images := config.unlabeled if config.data is None else config.data) is None:
        raise MaekitError("Name labelled images with --data, unlabelled ones with --unlabeled, or both.")
    return config.teacher, images


def _open_sources(config: DistillConfig) -> tuple[Source | None, Source | None, Source | None]:
    """Labelled, unlabelled and validation images."""
    unlabelled = None if config.unlabeled is None else open_source(config.unlabeled, config.source)
    if config.data is not None:
        if unlabelled or (data := open_source(config.data, config.source)).census.labelled:
            train, val = open_labelled(config.data, config.val, config.source, config.val_share)
            return train, unlabelled, val
        unlabelled = data
    val = None if config.val is None else labelled_part(open_source(config.val, config.source, EVALUATION))
    return None, unlabelled, val


def _student(spec: ModelSpec) -> ModelSpec:
    """A plain ViT becomes a DeiT of the same shape with a distillation token. Others stay as they are."""
    if not spec.is_plain_vit:
        return spec
    with torch.device("meta"):
        _, shape = vit_architecture(*vit_shape(build(spec)))
    args = {name: value for name, value in spec.args.items() if name != "global_pool"}
    return replace(spec, architecture=DISTILLED_DEIT, args=args | shape)


def _streams(config: DistillConfig, train: Source | None, unlabelled: Source | None) -> list[Stream]:
    rows = fitted_batch_size(config, sum(source.count for source in (train, unlabelled) if source))
    labelled_rows = rows if train else 0
    if train and unlabelled:  # even, so that mixup never blends a labelled image with an unlabelled one
        require(rows >= 4, "With --unlabeled, --batch_size must be at least 4.")
        labelled_rows = 2 * min(rows // 2 - 1, max(1, round(rows * (1 - config.unlabeled_share) / 2)))
    streams = [supervised.labelled_stream(config, train, labelled_rows)] if train else []
    if unlabelled:
        repeats, lanes = config.augment.repeats, config.source.open_shards
        streams.append(Stream(unlabelled, rows - labelled_rows, config.seed + 1, None, repeats, lanes))
    return streams


def _open_cache(
    config: DistillConfig, runtime: Runtime, spec: ModelSpec, streams: list[Stream], teacher: Teacher, checksum: str
) -> OutputCache:
    """The key holds all that decides the teacher's outputs, and nothing of the student but its input."""
    require(not config.early_sizes, "--cache.views replays whole views, so it cannot be used with --early_sizes.")
    batch_size, class_count = sum(stream.rows for stream in streams), len(spec.classes)
    taught = teacher.inference.model.spec
    key = digest(
        _CACHE_VERSION,
        [checksum, taught.architecture, taught.args, taught.image_size, taught.mean, taught.std, runtime.precision],
        [(s.source.fingerprint, s.source.modified, s.rows, s.order.lanes) for s in streams],
        [config.seed, asdict(config.crop), asdict(config.augment), spec.image_size, spec.mean, spec.std],
        [
            teacher.order.tolist(),
            config.cache.top_k,
            keeps_pairs(batch_size, runtime.world_size, config.device_batch_size),
        ],
    )
    folder = Path(config.cache.folder).expanduser() if config.cache.folder else cache_folder("teachers")
    # A multi-label teacher may be sure of any number of classes, so all its scores are kept.
    return OutputCache(
        folder / f"{key}.bin", batch_size, class_count, class_count if spec.multi_label else config.cache.top_k
    )


distill = Stage("distill", DistillConfig, run)

if __name__ == "__main__":
    distill.main()
