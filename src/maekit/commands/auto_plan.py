"""What `auto` decides: sizes that suit the time and the machine, and the route that suits the labels."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from maekit.inference.calibration import calibrated_loss
from maekit.inference.estimates import averaged, on_shared_images
from maekit.inference.predictor import Predictor
from maekit.inference.scores import Scores
from maekit.models.adapt import sensible_size, with_preprocessing
from maekit.models.spec import Model
from maekit.runtime.devices import Runtime

SHORTEST_STAGE = 0.01  # minutes
_TEACHER_SHARE, _FINE_TUNING_SHARE = 0.35, 0.2  # of the time, at the most
_STUDENT_SHARE = 0.45
_ENOUGH_TAUGHT, _ENOUGH_VIEWS = 1500, 12_000  # a smaller image is the lesser loss than falling short of these
_FINE_TUNING_EPOCHS = 42  # about, with its folds
_CLEARLY_BETTER = 0.9  # the fine-tuned student's loss, as a share of the frozen teacher's
_VALIDATIONS = 11
_TRAINING_COST = 3.5  # of an image, as a multiple of scoring it
_SHRINKAGES = (3 / 4, 4 / 7, 1 / 2)  # from 224 px: 168, 128 and 112
_SMALLEST_SHRUNK = 128


@dataclass(frozen=True)
class Plan:
    teacher_size: int
    student_size: int
    taught_images: int  # how many unlabelled images the teacher has time for
    fine_tuning_minutes: float | None  # none if its usual length fits


class Counts(NamedTuple):
    labelled: int
    validation: int
    unlabelled: int


def make_plan(teacher: Model, student: Model, seconds: float, counts: Counts, runtime: Runtime) -> Plan:
    """Every process times the models, as they may share the cores."""
    teacher_seconds, probed = _TEACHER_SHARE * seconds, counts.labelled + counts.validation
    wanted = (probed + min(counts.unlabelled, _ENOUGH_TAUGHT)) / teacher_seconds
    teacher_size, teacher_speed = _largest_size(teacher, wanted, runtime)

    fine_tuning = _FINE_TUNING_EPOCHS * counts.labelled * _TRAINING_COST  # in images scored
    wanted = _TRAINING_COST * _ENOUGH_VIEWS / (_STUDENT_SHARE * seconds) if counts.unlabelled else 0
    student_size, student_speed = _largest_size(student, wanted, runtime)
    allowed = (_FINE_TUNING_SHARE if counts.unlabelled else 1) * seconds
    fits = (fine_tuning + _VALIDATIONS * counts.validation) / student_speed < allowed
    return Plan(
        teacher_size,
        student_size,
        taught_images=max(counts.labelled, int(teacher_speed * teacher_seconds) - probed),
        fine_tuning_minutes=None if fits else max(SHORTEST_STAGE, round(allowed / 60, 2)),
    )


def _largest_size(model: Model, wanted_speed: float, runtime: Runtime) -> tuple[int, float]:
    """The side at which all devices together score that many images a second, or else the smallest; and its speed."""
    full = min(sensible_size(model))
    unit = getattr(getattr(model.network, "patch_embed", None), "patch_size", (32,))[0]
    unit = 32 if model.spec.is_swin else unit
    sides = [full, *(max(unit, round(full * share / unit) * unit) for share in _SHRINKAGES if full > _SMALLEST_SHRUNK)]
    for side in sides:
        sized = with_preprocessing(model, replace(model.spec.preprocessing, size=(side, side)))
        speed = sum(runtime.gather(Predictor(sized, runtime).speed()))
        if speed >= wanted_speed:
            break
    return side, speed


@dataclass(frozen=True)
class Route:
    name: str
    teachers: tuple[int, ...]  # places among the compared models
    scores: Scores
    loss: float


def compare_routes(frozen: Model, fine_tuned: Model) -> list[Route]:
    """The one to take comes first. They go by calibrated loss, as accuracy on a few labels is mostly luck."""
    scores = on_shared_images([frozen, fine_tuned], fine_tuned.spec.classes)
    routes = []
    for name, teachers in (
        {"frozen teacher": (0,), "fine-tuned student": (1,), "both together": (0, 1)}.items() if scores else ()
    ):
        mean = averaged([scores[index] for index in teachers])
        routes.append(Route(name, teachers, mean, calibrated_loss(mean, fine_tuned.spec.multi_label)))
    # A taught student stays near its teachers, while a self-trained one goes well beyond where it began.
    self_trains = bool(routes) and routes[1].loss < _CLEARLY_BETTER * routes[0].loss
    return sorted(routes, key=lambda route: (self_trains and route.teachers != (1,), route.loss))
