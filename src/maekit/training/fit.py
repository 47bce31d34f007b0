"""From a stage's plan to a finished run folder."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from maekit.batch import Batch, Size
from maekit.console import say
from maekit.data.loader import TrainingBatches
from maekit.data.source import Source
from maekit.data.stream import Stream
from maekit.data.unreadable import Unreadable
from maekit.engine.devices import Runtime
from maekit.engine.learner import Learner, can_compile
from maekit.engine.loop import Job, Loop, Validation
from maekit.engine.memory import fitting_batch, split_rows
from maekit.engine.run_folder import RunFolder
from maekit.engine.update import Schedule
from maekit.errors import MaekitError, require
from maekit.files import write_text
from maekit.models.folder import save_model
from maekit.models.spec import Model
from maekit.report.page import Findings, render
from maekit.report.plots import thinned
from maekit.training.backbone import Start, weights_checksum
from maekit.training.config import TrainConfig
from maekit.training.identity import settings_yaml, shareable_settings

_VALIDATIONS = 10
# Images times parameters, past which a run lasts long enough to repay compilation.
_WORTH_COMPILING = {"cpu": 2e11, "cuda": 2e13}


@dataclass(frozen=True)
class Plan:
    """What is particular to one stage."""

    stage: str
    start: Start
    objective: Any
    streams: Sequence[Stream]
    prepare: Callable[[Batch], Batch]
    conclude: Callable[[RunFolder], Findings]  # called on every process, with the final weights in place
    val: Source | None = None
    validate: Callable[[nn.Module], Validation] | None = None
    steps_per_epoch: float | None = None  # by default, one pass over the first stream
    replayed_steps: int | None = None
    identity: Mapping[str, str] = field(default_factory=dict)
    summary: Mapping[str, str] = field(default_factory=dict)
    lineage: Mapping[str, Any] = field(default_factory=dict)


def fitted_batch_size(config: TrainConfig, images: int) -> int:
    """No larger than the data, so that an epoch is at least one step."""
    if config.batch_size > images:
        say(f"The batch of {config.batch_size} is cut to the {images} images that there are.")
    return min(config.batch_size, images)


def fit(config: TrainConfig, runtime: Runtime, plan: Plan) -> RunFolder:
    folder = RunFolder(Path(config.out or f"runs/{plan.stage}").expanduser())
    schedule, batches = _schedule(config, plan)
    require(not config.tracker or find_spec(config.tracker), f"--tracker needs `pip install {config.tracker}`.")
    with ExitStack() as stack, _explained_failures():
        runtime.on_first(lambda: stack.enter_context(folder.locked()))
        if runtime.on_first(lambda: folder.claim(_identity(config, plan), settings_yaml(config))):
            say(f"{folder.path} has already finished. Its model is in {folder.model}.")
            return folder

        spec, objective = plan.start.model.spec, plan.objective.to(runtime.device).train()
        parts = _prepare_objective(config, runtime, plan, schedule.batch_size)
        compiled = _should_compile(config, runtime, plan, schedule)
        summary = _summary(config, runtime, plan, schedule, parts, compiled)
        for name, text in summary.items():
            say(f"{name:10} {text}")
        unreadable = Unreadable(sum(stream.source.count for stream in plan.streams), config.max_unreadable)
        job = Job(
            plan.stage,
            schedule,
            parts,
            partial(batches.load, parts=parts, workers=runtime.workers, pin=runtime.on_gpu),
            plan.prepare,
            unreadable.add,
            json.dumps(spec.to_json()),
            plan.validate,
            config.validate_every or math.ceil(max(schedule.steps_per_epoch, schedule.steps / _VALIDATIONS)),
        )
        stack.enter_context(runtime.tracking(config.tracker, folder.path, shareable_settings(config)))
        loop = Loop(job, Learner(objective, config.optim, runtime, config.ema, compiled), config, runtime, folder)
        loop.run()
        unreadable.summarise()
        if loop.best:
            say(f"Keeping the weights of step {loop.best['step']}, which validated best.")
        with torch.compiler.set_stance("force_eager"):
            findings = plan.conclude(folder)
        runtime.on_first(partial(_finish, config, plan, folder, schedule, summary, findings, unreadable.files))
    say(f"Model: {folder.model}  Report: {folder.report}")
    return folder


def _schedule(config: TrainConfig, plan: Plan) -> tuple[Schedule, TrainingBatches]:
    first, spec = plan.streams[0], plan.start.model.spec
    per_epoch = plan.steps_per_epoch or first.source.count / first.rows
    require(config.steps or config.epochs, "Give the length of the run, with --epochs or --steps.")
    steps = config.steps or max(1, math.ceil((config.epochs or 0) * per_epoch - 1e-9))
    phases = len(config.early_sizes) + 1
    early = [
        (steps * n // phases, _scaled(spec.image_size, height, plan)) for n, height in enumerate(config.early_sizes, 1)
    ]
    return (
        Schedule(config.optim, sum(stream.rows for stream in plan.streams), steps, per_epoch),
        TrainingBatches(
            plan.streams, spec.image_size, config.crop, len(spec.classes), config.seed, early, plan.replayed_steps
        ),
    )


def _scaled(full: Size, height: int, plan: Plan) -> Size:
    patch = plan.start.model.network.patch_embed.patch_size[0]
    height = min(height, full[0])
    return max(2, round(height / patch)) * patch, max(2, round(full[1] * height / full[0] / patch)) * patch


def _identity(config: TrainConfig, plan: Plan) -> dict[str, Any]:
    init = plan.start.init
    return {
        "stage": plan.stage,
        "the data": "+".join(f"{s.source.count} images ({s.source.fingerprint[:12]})" for s in plan.streams),
        "the validation data": plan.val and f"{plan.val.count} images ({plan.val.fingerprint[:12]})",
        "the starting weights": init and weights_checksum(init.network),
        **plan.identity,
        **shareable_settings(config),
    }


def _prepare_objective(config: TrainConfig, runtime: Runtime, plan: Plan, batch_size: int) -> list[slice]:
    """Choose its kernels, and return this process's parts of the batch."""
    objective, spec = plan.objective, plan.start.model.spec
    runtime.tune(objective, training=True)
    if config.activation_checkpointing:
        for module in objective.children():
            if hasattr(module, "set_grad_checkpointing"):
                module.set_grad_checkpointing(True)
    blank = partial(Batch.blank, size=spec.image_size, classes=len(spec.classes), device=runtime.device)
    most = config.device_batch_size or fitting_batch(objective, blank, runtime)
    return split_rows(batch_size, runtime.rank, runtime.world_size, most)


def _should_compile(config: TrainConfig, runtime: Runtime, plan: Plan, schedule: Schedule) -> bool:
    if config.compile is not None:
        require(not config.compile or can_compile(runtime), "--compile needs g++, and a GPU from Volta on if any.")
        return config.compile
    work = schedule.steps * schedule.batch_size * plan.start.model.parameter_count / runtime.world_size
    return work > _WORTH_COMPILING[runtime.device.type] and can_compile(runtime)


def _summary(
    config: TrainConfig, runtime: Runtime, plan: Plan, schedule: Schedule, parts: list[slice], compiled: bool
) -> dict[str, str]:
    model, spec = plan.start.model, plan.start.model.spec
    classes = f", {len(spec.classes):,} classes" + ", multi-label" * spec.multi_label if spec.classes else ""
    overrides = ", ".join(f"{name} {value}" for name, value in spec.args.items())
    lines = {
        "data": "; ".join(f"{s.source.name}, {s.source.count:,} images" for s in plan.streams) + classes,
        "validation": plan.val and f"{plan.val.name}, {plan.val.count:,} images",
        "model": f"{spec.architecture}{f' ({overrides})' if overrides else ''}, "
        f"{model.parameter_count / 1e6:.1f} M parameters, {spec.image_size[0]} x {spec.image_size[1]} px",
        "init": config.init and "; ".join([config.init, *plan.start.notes]),
        **plan.summary,
        "devices": runtime.describe(),
        "batch": f"{schedule.batch_size}, as {len(parts)} x {parts[0].stop - parts[0].start} on each device",
        "schedule": f"{schedule.steps:,} steps ({schedule.steps / schedule.steps_per_epoch:.4g} epochs), "
        f"{config.optim.name}, peak learning rate {schedule.peak:.3g}",
        "precision": runtime.precision + ", compiled" * compiled,
    }
    return {name: text for name, text in lines.items() if text}


def _finish(
    config: TrainConfig,
    plan: Plan,
    folder: RunFolder,
    schedule: Schedule,
    summary: dict[str, str],
    findings: Findings,
    unreadable: dict[str, str],
) -> None:
    spec, records = plan.start.model.spec, folder.metrics()
    if not findings.results and (loss := records[-1]["loss"]) is not None:
        findings = replace(findings, results={"loss": loss})
    entry = {
        "stage": plan.stage,
        "images": sum(stream.source.count for stream in plan.streams),
        "steps": schedule.steps,
        "batch_size": schedule.batch_size,
        "validation_images": plan.val.count if plan.val else 0,
        "results": dict(findings.results),
        **plan.lineage,
    }
    decoder = plan.objective.decoder.state_dict() if spec.pretraining else {}
    model = Model(replace(spec, lineage=(*spec.lineage, entry)), plan.start.model.network, decoder)
    save_model(model, folder.model, thinned(records))
    summary = summary | {"time": str(timedelta(seconds=round(records[-1]["seconds"])))}
    write_text(
        folder.report, render(f"{plan.stage}: {folder.path.resolve().name}", summary, records, findings, unreadable)
    )


@contextmanager
def _explained_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in text:
            raise MaekitError(
                "Out of memory. Lower --device_batch_size or add --activation_checkpointing; "
                "the global batch and the result stay the same."
            ) from None
        if isinstance(error, torch.distributed.DistError) or "gloo" in text.lower():
            raise MaekitError("Another process of this run has stopped. The same command resumes the run.") from None
        if "DataLoader worker" in text or "shared memory" in text:
            raise MaekitError("A loader worker died, most likely out of memory or /dev/shm. Lower --workers.") from None
        raise
