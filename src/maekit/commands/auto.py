"""The `auto` command. It only chooses and runs other commands, each in a run folder inside its own."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from maekit.cli.command import Command
from maekit.commands.auto_plan import SHORTEST_STAGE, Counts, Plan, Route, compare_routes, make_plan
from maekit.common.clock import seconds_left
from maekit.common.console import announced, say, show_table
from maekit.common.errors import MaekitError, require_positive
from maekit.common.files import write_text
from maekit.common.settings import EXECUTION, LOCATION, MAIN, Given, flat_fields
from maekit.data.shards.location import without_secrets
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.sources import Sources
from maekit.finetune.classify import classify
from maekit.finetune.distill import distill, published_recipe
from maekit.inference.estimates import from_lineage, top1_results
from maekit.inference.metrics import in_words, with_interval
from maekit.models.folder import read_history, save_model
from maekit.models.load import load_model
from maekit.models.spec import Model
from maekit.report.page import Report, render
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import Runtime
from maekit.training.identity import deciding_settings, inputs_identity, settings_yaml
from maekit.training.run_folder import RunFolder
from maekit.training.stage import Stage

_CLOSING_MINUTES = 0.03
_PASSED_ON = ("data", "val", "precision", "workers", "threads")


@dataclass(frozen=True, kw_only=True)
class AutoConfig(DeviceConfig):
    """Make the most accurate small classifier that fits in the time, from a few labels and any unlabelled images."""

    data: Given = field(metadata=MAIN | LOCATION)
    """The labelled images."""
    unlabeled: Given | None = field(default=None, metadata=MAIN | LOCATION)
    """Images without labels. By default, those of --data that have none."""
    minutes: float = field(default=10.0, metadata=MAIN)
    """The wall time of the whole command, downloads aside."""
    out: Given = field(default="runs/auto", metadata=MAIN | EXECUTION)
    """The folder for the model, the report and the runs behind them. The same command resumes it."""
    student: Given = field(default="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", metadata=MAIN | LOCATION)
    """The weights that the classifier starts from: a Hub id, or a run or model folder."""
    teacher: Given = field(default="timm/vit_small_patch14_dinov2.lvd142m", metadata=LOCATION)
    """The encoder whose frozen features may teach it, such as a `mae` run of your own."""
    val: Given | None = field(default=None, metadata=LOCATION)
    """Images to compare the routes and score the model on. By default, cross-validation does that."""
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "minutes")


def run(config: AutoConfig) -> RunFolder:
    folder = RunFolder(Path(config.out).expanduser(), has_stages=True)
    sources = Sources(config.source)
    labelled, val = sources.labelled(config.data, config.val, share=0)
    unlabeled = config.unlabeled
    if unlabeled is None and sources.unlabelled(config.data).count > sources.open(config.data).label_counts.labelled:
        unlabeled = config.data
    pool = None if unlabeled is None else sources.unlabelled(unlabeled)
    student = _weights(config.student, "student")
    teacher = _weights(config.teacher, "teacher") if pool else student
    trained = [(source, source is labelled) for source in (labelled, pool) if source]
    identity = inputs_identity("auto", trained, (val, True) if val else None, [student, teacher])

    with Runtime(config) as runtime, ExitStack() as stack:
        runtime.on_first(lambda: stack.enter_context(folder.locked()))
        if runtime.on_first(lambda: folder.claim(identity | deciding_settings(config), {}, settings_yaml(config))):
            say(f"{folder.path} has already finished. Its model is in {folder.model}.")
            return folder
        stages = _Stages(config, folder, runtime)
        if pool is None:
            say("There are no unlabelled images to teach with, so the student is only fine-tuned.")
        counts = Counts(labelled.count, val.count if val else 0, pool.count if pool else 0)
        seconds = max(1, seconds_left(config.minutes))
        with announced("Timing the models, to see what fits."):
            sizes = stages.decided("sizes", lambda: asdict(make_plan(teacher, student, seconds, counts, runtime)))
        final, routes = _train(stages, Plan(**sizes), unlabeled)
        runtime.on_first(lambda: _save(final, routes, stages))
    return folder


def _train(stages: "_Stages", plan: Plan, unlabeled: str | None) -> tuple[RunFolder, list[Route]]:
    config = stages.config
    student = {"init": config.student, "image_size": plan.student_size}
    if unlabeled is None:
        return stages.run(classify, "fine-tuned", **student, minutes=plan.fine_tuning_minutes and stages.rest()), []
    teacher = {"init": config.teacher, "image_size": plan.teacher_size, "freeze_backbone": True}
    fine_tuned = stages.run(classify, "fine-tuned", **student, minutes=plan.fine_tuning_minutes, score_test=False)
    frozen = stages.run(classify, "frozen", **teacher, score_test=False)

    models = load_model(str(frozen.model)), load_model(str(fine_tuned.model))
    routes = compare_routes(*models)
    if routes:
        show_table(*_table(routes))
    else:
        say("There are too few labels to compare the routes, so both models teach.")
    teachers = [str((frozen, fine_tuned)[index].path) for index in (routes[0].teachers if routes else (0, 1))]
    last = {"init": str(fine_tuned.path), "unlabeled": unlabeled, "minutes": stages.rest()}
    if teachers == [last["init"]] and not models[1].spec.multi_label:
        return stages.run(classify, "self-trained", **last), routes
    teaching = dict(zip(("teacher", "second_teacher"), teachers, strict=False))
    last |= {"config": published_recipe(models[1].spec), "unlabeled_count": plan.taught_images}
    return stages.run(distill, "distilled", **teaching, **last), routes


class _Stages:
    """Runs commands as a user would, and keeps what the clock decided, so that a resumed run repeats them exactly."""

    def __init__(self, config: AutoConfig, folder: RunFolder, runtime: Runtime) -> None:
        self.config = config
        self.folder = folder
        self.runtime = runtime
        self.commands: list[str] = []
        self._plan = runtime.on_first(folder.plan)
        self._minutes_before = self._plan.get("minutes spent", 0.0)  # by the stages that finished before a restart

    def decided(self, name: str, decide: Callable[[], Any]) -> Any:
        if name not in self._plan:
            self._keep(name, self.runtime.gather(decide())[0])
        return self._plan[name]

    def rest(self) -> float:
        """The minutes for the last stage."""
        return self.decided(
            "last stage", lambda: round(max(SHORTEST_STAGE, self._minutes_left() - _CLOSING_MINUTES), 2)
        )

    def run(self, stage: Stage[...], name: str, **flags: Any) -> RunFolder:
        config = self.config
        shared = [
            (name, spec) for name, spec in flat_fields(config) if name in _PASSED_ON or name.startswith("source.")
        ]
        given = {name: attrgetter(name)(config) for name, spec in shared if attrgetter(name)(config) != spec.default}
        flags = {name: value for name, value in (given | flags).items() if value is not None}
        flags["out"] = str(self.folder.path / name)
        words = [word for name, value in flags.items() for word in (f"--{name}", _as_word(value))]
        self.commands.append(shlex.join(["maekit", stage.name, *words]))
        say("")
        say(f"$ {self.commands[-1]}")
        finished = stage(**flags)
        self._keep("minutes spent", config.minutes - self._minutes_left())
        return finished

    def _minutes_left(self) -> float:
        return seconds_left(self.config.minutes - self._minutes_before) / 60

    def _keep(self, name: str, value: Any) -> None:
        self._plan[name] = value
        self.runtime.on_first(lambda: self.folder.store_plan(self._plan))


def _as_word(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else without_secrets(str(value))


def _weights(name: str, role: str) -> Model:
    try:
        return load_model(name)
    except MaekitError as error:
        raise MaekitError(
            f"The {role}'s weights are needed, from the Hub or as a folder in --{role}. {error}"
        ) from None


def _table(routes: list[Route]) -> tuple[list[str], list[list[str]]]:
    rows = [[route.name, with_interval(top1_results(route.scores)), f"{route.loss:.3f}"] for route in routes]
    return ["route, the chosen one first", f"top1 of {len(routes[0].scores):,} (95% interval)", "loss"], rows


def _save(final: RunFolder, routes: list[Route], stages: _Stages) -> None:
    folder, model = stages.folder, load_model(str(final.model))
    tables = {"Commands": [["Each has its own report"], *([command] for command in stages.commands)]}
    if routes:
        header, rows = _table(routes)
        tables = {"Routes, on held-out labels": [header, *rows]} | tables
    summary = {"model": "{}, {} x {} px".format(model.spec.architecture, *model.spec.image_size)}
    estimates = from_lineage(model.spec.lineage[-1])
    report = Report(estimates=estimates, tables=tables)
    write_text(folder.report, render(f"auto: {folder.path.resolve().name}", summary, final.metrics(), report, {}))
    save_model(model, folder.model, read_history(final.model))
    say("")
    for scored_on, results in estimates.items():
        say(in_words(results, scored_on))
    say(f"Model: {folder.model}  Report: {folder.report}")


auto = Command("auto", AutoConfig, run)
