"""Who teaches the student: another model, the student itself, or both. The held-out labels decide."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from maekit.common.console import say, show_table
from maekit.inference.calibration import calibrated_loss
from maekit.inference.estimates import averaged, on_shared_images, top1_results
from maekit.inference.metrics import with_interval
from maekit.inference.scores import Scores
from maekit.models.load import load_model
from maekit.models.spec import Model
from maekit.training.run_folder import RunFolder

_CLEARLY_BETTER, _FAR_BETTER = 0.9, 0.75  # one route's loss, as a share of another's
OTHER, ITSELF, BOTH = (0,), (1,), (0, 1)


@dataclass(frozen=True)
class Route:
    name: str
    teachers: tuple[int, ...]  # places among the compared models
    scores: Scores
    loss: float


Losses = Mapping[tuple[int, ...], float]  # by teachers
Rule = Callable[[Losses], tuple[int, ...]]


def favouring_both(losses: Losses, margin: float = _CLEARLY_BETTER) -> tuple[int, ...]:
    """Unlike models make different mistakes, so their mean nearly always beats either."""
    best = min(losses, key=losses.__getitem__)
    return best if losses[best] < margin * losses[BOTH] else BOTH


def favouring_the_student(losses: Losses) -> tuple[int, ...]:
    """Its folds have fewer labels than the probe's, and so understate it. Self-trained, it also outgrows its start."""
    return ITSELF if losses[ITSELF] < _FAR_BETTER * losses[OTHER] else favouring_both(losses, _FAR_BETTER)


def choose_route(name: str, other: RunFolder, fine_tuned: RunFolder, rule: Rule) -> tuple[tuple[int, ...], list[Route]]:
    """The teachers, as places among the two runs, and the comparison behind that choice."""
    routes = compare_routes(name, load_model(str(other.model)), load_model(str(fine_tuned.model)), rule)
    if not routes:
        say("There are too few labels to compare the routes, so both models teach.")
        return BOTH, []
    show_table(*route_table(routes))
    return routes[0].teachers, routes


def compare_routes(name: str, other: Model, fine_tuned: Model, rule: Rule) -> list[Route]:
    """The one to take comes first. They go by calibrated loss, as accuracy on a few labels is mostly luck."""
    if not (scores := on_shared_images([other, fine_tuned], fine_tuned.spec.classes)):
        return []
    routes = []
    for title, teachers in {name: OTHER, "fine-tuned student": ITSELF, "both together": BOTH}.items():
        mean = averaged([scores[index] for index in teachers])
        routes.append(Route(title, teachers, mean, calibrated_loss(mean, fine_tuned.spec.multi_label)))
    chosen = rule({route.teachers: route.loss for route in routes})
    return sorted(routes, key=lambda route: (route.teachers != chosen, route.loss))


def teacher_flags(teachers: tuple[int, ...], *runs: RunFolder) -> dict[str, str]:
    return {flag: str(runs[index].path) for flag, index in zip(("teacher", "second_teacher"), teachers, strict=False)}


def route_table(routes: list[Route]) -> tuple[list[str], list[list[str]]]:
    rows = [[route.name, with_interval(top1_results(route.scores)), f"{route.loss:.3f}"] for route in routes]
    return ["route, the chosen one first", f"top1 of {len(routes[0].scores):,} (95% interval)", "loss"], rows
