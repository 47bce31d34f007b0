"""The `auto` command: its run folder, the choice of its pipeline, and its report."""

from contextlib import ExitStack
from pathlib import Path

from maekit.cli.command import Command
from maekit.commands.auto import published, scratch
from maekit.commands.auto.config import AutoConfig
from maekit.commands.auto.routes import Route, route_table
from maekit.commands.auto.stages import Stages
from maekit.commands.auto.task import Task
from maekit.common.console import say
from maekit.common.errors import require
from maekit.common.files import write_text
from maekit.data.loading.profile import Profile
from maekit.inference.estimates import from_lineage
from maekit.inference.metrics import in_words
from maekit.models.folder import read_history, save_model
from maekit.models.load import load_model
from maekit.report.page import Report, render
from maekit.runtime.devices import Runtime
from maekit.training.identity import deciding_settings, inputs_identity, settings_yaml
from maekit.training.run_folder import RunFolder


def run(config: AutoConfig) -> RunFolder:
    folder = RunFolder(Path(config.out).expanduser(), has_stages=True)
    task = Task.of(config)
    from_scratch = config.from_scratch or (not config.names_weights and _has_many_bands(task))
    require(
        from_scratch or config.backbone == "vit", "--backbone needs --from_scratch. A published Swin goes in --student."
    )
    weights = [] if from_scratch else published.starting_weights(config, task)
    trained = [(source, source is task.labelled) for source in (task.labelled, task.pool) if source]
    identity = inputs_identity("auto", trained, (task.val, True) if task.val else None, weights)

    with Runtime(config) as runtime, ExitStack() as stack:
        runtime.on_first(lambda: stack.enter_context(folder.locked()))
        if runtime.on_first(lambda: folder.claim(identity | deciding_settings(config), {}, settings_yaml(config))):
            say(f"{folder.path} has already finished. Its model is in {folder.model}.")
            return folder
        stages = Stages(config, folder, runtime)
        final, routes = scratch.train(stages, task) if from_scratch else published.train(stages, task, *weights)
        runtime.on_first(lambda: _save(final, routes, stages))
    return folder


def _has_many_bands(task: Task) -> bool:
    if (bands := Profile(task.labelled).bands or 3) > 3:
        say(f"No published encoder has seen {bands} bands, so this run is from scratch. --student names one anyway.")
    return bands > 3


def _save(final: RunFolder, routes: list[Route], stages: Stages) -> None:
    folder, model = stages.folder, load_model(str(final.model))
    tables = {"Commands": [["Each has its own report"], *([command] for command in stages.commands)]}
    if routes:
        header, rows = route_table(routes)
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
