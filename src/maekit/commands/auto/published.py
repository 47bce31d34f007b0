"""The route from published weights, at sizes that suit the time and the machine."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from maekit.commands.auto.config import AutoConfig
from maekit.commands.auto.routes import ITSELF, Route, choose_route, favouring_the_student, teacher_flags
from maekit.commands.auto.stages import SHORTEST_STAGE, Stages
from maekit.commands.auto.task import Task
from maekit.common.clock import seconds_left
from maekit.common.console import announced, say
from maekit.common.errors import MaekitError
from maekit.finetune.classify import classify
from maekit.finetune.distill import distill, published_recipe
from maekit.inference.predictor import Predictor
from maekit.models.adapt import sensible_size, with_preprocessing
from maekit.models.load import load_model
from maekit.models.spec import Model
from maekit.runtime.devices import Runtime
from maekit.training.run_folder import RunFolder
from maekit.training.sizes import typical_side

_STUDENT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
_TEACHER = "timm/vit_small_patch14_dinov2.lvd142m"
_TEACHER_SHARE, _FINE_TUNING_SHARE = 0.35, 0.3  # of the time, at the most
_STUDENT_SHARE = 0.45
# A smaller image is the lesser loss than falling short of these: images taught, and views in each kind of training.
_ENOUGH_TAUGHT, _ENOUGH_DISTILLED, _ENOUGH_SELF_TRAINED = 1500, 4500, 12_000
_MOST_ENLARGED = 1.1
_ENOUGH_TO_START_AFRESH = 0.5  # minutes
_FINE_TUNING_EPOCHS = 42  # about, with its folds
_VALIDATIONS = 11
_TRAINING_COST = 3.5  # of an image, as a multiple of scoring it
_SHRINKAGES = (3 / 4, 4 / 7, 1 / 2)  # from 224 px: 168, 128 and 112
_SMALLEST_SHRUNK = 128


@dataclass(frozen=True)
class Plan:
    teacher_size: int
    student_size: int
    distilled_size: int
    taught_images: int  # how many unlabelled images the teacher has time for
    fine_tuning_minutes: float | None  # none if its usual length fits


class Counts(NamedTuple):
    labelled: int
    validation: int
    unlabelled: int


def starting_weights(config: AutoConfig, task: Task) -> list[Model]:
    """The student's and the teacher's."""
    student = _weights(config.student or _STUDENT, "student")
    return [student, _weights(config.teacher or _TEACHER, "teacher") if task.pool else student]


def train(stages: Stages, task: Task, student: Model, teacher: Model) -> tuple[RunFolder, list[Route]]:
    config = stages.config
    sources = task.labelled, task.val, task.pool
    counts = Counts(*(source.count if source else 0 for source in sources))
    side = typical_side(task.labelled)
    seconds = max(1, seconds_left(config.minutes))
    with announced("Timing the models, to see what fits."):
        plan = Plan(
            **stages.decided(
                "sizes", lambda: asdict(make_plan(teacher, student, seconds, counts, side, stages.runtime))
            )
        )

    start = {"init": config.student or _STUDENT, "image_size": plan.student_size}
    if not task.pool:
        say("There are no unlabelled images to teach with, so the student is only fine-tuned.")
        return stages.run_on_labels(
            classify, "fine-tuned", **start, minutes=plan.fine_tuning_minutes and stages.rest()
        ), []
    probe = {"init": config.teacher or _TEACHER, "image_size": plan.teacher_size, "freeze_backbone": True}
    fine_tuned = stages.run_on_labels(
        classify, "fine-tuned", **start, minutes=plan.fine_tuning_minutes, score_test=False
    )
    frozen = stages.run_on_labels(classify, "frozen", **probe, score_test=False)

    teachers, routes = choose_route("frozen teacher", frozen, fine_tuned, favouring_the_student)
    if teachers == ITSELF and not task.is_multi_label:
        # It will outgrow the fine-tuned model, and so needs labels that it has not learnt for a score of its own.
        afresh = task.val_share and stages.rest() >= _ENOUGH_TO_START_AFRESH
        start = start | {"val_share": task.val_share} if afresh else {"init": str(fine_tuned.path)}
        last = stages.run_on_labels(classify, "self-trained", **start, unlabeled=task.unlabeled, minutes=stages.rest())
        return last, routes

    count = plan.taught_images if plan.taught_images < task.pool.count else None
    pool = {"unlabeled": task.unlabeled, "unlabeled_count": count}
    if not task.is_multi_label:
        frozen = stages.run_on_labels(classify, "frozen-self-trained", **probe, **pool, score_test=False)
    start = {"config": published_recipe(student.spec), "init": str(fine_tuned.path), "image_size": plan.distilled_size}
    teaching = teacher_flags(teachers, frozen, fine_tuned)
    return stages.run_on_labels(distill, "distilled", **start, **teaching, **pool, minutes=stages.rest()), routes


def make_plan(
    teacher: Model, student: Model, seconds: float, counts: Counts, side: int | None, runtime: Runtime
) -> Plan:
    """Every process times the models, as they may share the cores."""
    teacher_seconds, probed = _TEACHER_SHARE * seconds, counts.labelled + counts.validation
    wanted = (probed + min(counts.unlabelled, _ENOUGH_TAUGHT)) / teacher_seconds
    teacher_size, teacher_speed = _largest_size(_speeds(teacher, runtime), wanted)

    scored = _FINE_TUNING_EPOCHS * counts.labelled * _TRAINING_COST + _VALIDATIONS * counts.validation
    allowed = (_FINE_TUNING_SHARE if counts.unlabelled else 1) * seconds
    per_view = _TRAINING_COST / (_STUDENT_SHARE * seconds) if counts.unlabelled else 0
    speeds = list(_speeds(student, runtime))
    student_size, student_speed = _largest_size(speeds, min(scored / allowed, per_view * _ENOUGH_SELF_TRAINED))
    detailed = [each for each in speeds if each[0] <= max(student_size, _MOST_ENLARGED * (side or 0))]
    distilled_size, _ = _largest_size(detailed, per_view * _ENOUGH_DISTILLED)

    fits = scored / student_speed < allowed
    return Plan(
        teacher_size,
        student_size,
        distilled_size,
        taught_images=max(counts.labelled, int(teacher_speed * teacher_seconds) - probed),
        fine_tuning_minutes=None if fits else max(SHORTEST_STAGE, round(allowed / 60, 2)),
    )


def _largest_size(speeds: Iterable[tuple[int, float]], wanted: float) -> tuple[int, float]:
    """The first side that is that quick, or else the last; and its speed."""
    for side, speed in speeds:
        if speed >= wanted:
            return side, speed
    return side, speed


def _speeds(model: Model, runtime: Runtime) -> Iterator[tuple[int, float]]:
    """Sides from the largest down, each with the images that all devices together score in a second."""
    full = min(sensible_size(model))
    unit = getattr(getattr(model.network, "patch_embed", None), "patch_size", (32,))[0]
    unit = 32 if model.spec.is_swin else unit
    sides = [full, *(max(unit, round(full * share / unit) * unit) for share in _SHRINKAGES if full > _SMALLEST_SHRUNK)]
    for side in sides:
        sized = with_preprocessing(model, replace(model.spec.preprocessing, size=(side, side)))
        yield side, sum(runtime.gather(Predictor(sized, runtime).speed()))


def _weights(name: str, role: str) -> Model:
    try:
        return load_model(name)
    except MaekitError as error:
        raise MaekitError(
            f"The {role}'s weights are needed, from the Hub or as a folder in --{role}. {error}"
        ) from None
