"""From a method to a finished run folder: claim the folder, describe the run, train, and save the results."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch

from maekit.common.console import announced, say
from maekit.common.errors import require
from maekit.common.files import write_text
from maekit.common.settings import Settings
from maekit.inference.estimates import from_lineage
from maekit.inference.metrics import in_words
from maekit.models.folder import save_model
from maekit.models.spec import Model
from maekit.report.page import Report, render
from maekit.report.plots import thinned
from maekit.runtime.failures import explained_failures
from maekit.training.identity import deciding_settings, run_identity, settings_yaml
from maekit.training.length import steps_that_fit
from maekit.training.method import Method
from maekit.training.notices import notices
from maekit.training.run_folder import RunFolder
from maekit.training.summary import summarise
from maekit.training.trackers import tracking
from maekit.training.trainer import Trainer


def run_method(stage: str, method: Method, folder: RunFolder, given: Settings) -> RunFolder:
    """`given` holds the settings that the user chose, as opposed to a shipped recipe."""
    config, runtime = method.config, method.runtime
    has_length = config.steps or config.minutes or config.epochs is not None
    require(has_length, "Give the length of the run, with --epochs, --steps or --minutes.")
    require(not config.tracker or find_spec(config.tracker), f"--tracker needs `pip install {config.tracker}`.")
    with ExitStack() as stack, explained_failures("Lower --device_batch_size, or add --activation_checkpointing."):
        runtime.on_first(lambda: stack.enter_context(folder.locked()))
        defaults = deciding_settings(type(config)())
        with announced("Taking the checksums of the data and the weights."):
            done = runtime.on_first(lambda: folder.claim(run_identity(stage, method), defaults, settings_yaml(config)))
        if done:
            say(f"{folder.path} has already finished. Its model is in {folder.model}.")
            return folder

        method.start()
        with announced("Measuring the model on its device."):
            trainer = Trainer(stage, method, folder)
        if config.is_timed:
            _fit_to_minutes(trainer, config.minutes or 0)
        for notice in notices(trainer, given):
            say(notice)
        summary = summarise(trainer)
        for name, text in summary.items():
            say(f"{name:10} {text}")
        with tracking(config.tracker if runtime.rank == 0 else None, folder.path, deciding_settings(config)) as track:
            trainer.train(track)

        trainer.unreadable.summarise()
        if trainer.state.best:
            say(f"Keeping the weights of step {trainer.state.best['step']}, which validated best.")
        method.finish(folder)
        with torch.compiler.set_stance("force_eager"), announced("Making the report."):
            report = method.report(folder)
        runtime.on_first(lambda: _save_results(trainer, summary, report))
    return folder


def _fit_to_minutes(trainer: Trainer, minutes: float) -> None:
    """Once only, so that a resumed run has the same steps."""
    runtime, folder = trainer.runtime, trainer.folder
    if not (plan := runtime.on_first(folder.plan)):
        plan = {"steps": steps_that_fit(trainer, minutes)}
        runtime.on_first(lambda: folder.store_plan(plan))
    trainer.set_length(plan["steps"])


def _save_results(trainer: Trainer, summary: dict[str, str], report: Report) -> None:
    method, folder = trainer.method, trainer.folder
    records = folder.metrics()
    if not method.objective.spec.classes and records and records[-1].get("loss") is not None:
        report = replace(report, results={"loss": records[-1]["loss"]})
    entry = {
        "stage": trainer.stage,
        "images": sum(sampler.source.count for sampler in method.samplers),
        "steps": trainer.schedule.steps,
        "batch_size": trainer.schedule.batch_size,
        "validation_images": method.val.count if method.val else 0,
        "from_weights": method.init is not None,
        "results": dict(report.results),
        **method.lineage(),
    }
    summary = summary | {"time": str(timedelta(seconds=round(trainer.meter.seconds)))}
    save_results(folder, method.model, entry, summary, report, trainer.unreadable.files)


def save_results(
    folder: RunFolder,
    model: Model,
    entry: dict[str, Any],
    summary: Mapping[str, str],
    report: Report,
    unreadable: Mapping[str, str],
) -> None:
    """Write the report, and the model with `entry` added to its lineage."""
    records = folder.metrics()
    title = f"{entry['stage']}: {folder.path.resolve().name}"
    estimates = from_lineage(entry)
    write_text(folder.report, render(title, summary, records, replace(report, estimates=estimates), unreadable))
    # The model comes last, as it marks the run as finished.
    spec = replace(model.spec, lineage=(*model.spec.lineage, entry))
    save_model(replace(model, spec=spec), folder.model, thinned(records))
    for scored_on, results in estimates.items():
        say(in_words(results, scored_on))
    say(f"Model: {folder.model}  Report: {folder.report}")
