"""From a stage's plan to a finished run folder."""

import json
import math
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from maekit.common.console import say
from maekit.common.errors import MaekitError, require
from maekit.common.files import write_text
from maekit.data.batch import Batch, Size
from maekit.data.images.unreadable import Unreadable
from maekit.data.loading.device_decode import require_device_decoder
from maekit.data.loading.loader import TrainingBatches
from maekit.models.folder import save_model
from maekit.models.spec import Model
from maekit.objectives.shortcut import skip_dropped_paths
from maekit.report.page import Report, render
from maekit.report.plots import thinned
from maekit.runtime.cuda import GpuConfig
from maekit.runtime.devices import Runtime
from maekit.runtime.failures import explained_failures
from maekit.training.config import TrainConfig
from maekit.training.identity import run_identity, settings_yaml, shareable_settings
from maekit.training.method import Plan
from maekit.training.microbatches import largest_microbatch, split_batch
from maekit.training.optim.optimiser import Schedule
from maekit.training.run_folder import RunFolder
from maekit.training.state import Learner, can_compile
from maekit.training.summary import summarise
from maekit.training.trainer import Job, Loop

_VALIDATIONS = 10
# Images times parameters, past which a run lasts long enough to repay compilation.
_WORTH_COMPILING = {"cpu": 2e11, "cuda": 2e13}


def fit(config: TrainConfig, runtime: Runtime, plan: Plan) -> RunFolder:
    folder = RunFolder(Path(config.out or f"runs/{plan.stage}").expanduser())
    if not runtime.on_gpu and config.gpu != GpuConfig():
        say("There is no CUDA device, so the --gpu settings are left out.")
    nvjpeg = runtime.on_gpu and config.gpu.nvjpeg
    if nvjpeg:
        require_device_decoder()
    schedule, batches = _schedule(config, plan, nvjpeg)
    require(not config.tracker or find_spec(config.tracker), f"--tracker needs `pip install {config.tracker}`.")
    with ExitStack() as stack, explained_failures("Lower --device_batch_size, or add --activation_checkpointing."):
        runtime.on_first(lambda: stack.enter_context(folder.locked()))
        defaults = shareable_settings(type(config)())
        if runtime.on_first(lambda: folder.claim(run_identity(config, plan), defaults, settings_yaml(config))):
            say(f"{folder.path} has already finished. Its model is in {folder.model}.")
            return folder

        spec, objective = plan.start.model.spec, plan.objective.to(runtime.device).train()
        runtime.tune(objective, training=True)
        if config.activation_checkpointing:
            _recompute_activations(objective)
        blank = partial(Batch.blank, size=spec.image_size, classes=len(spec.classes), device=runtime.device)
        most = config.device_batch_size or largest_microbatch(objective, blank, runtime)
        parts = split_batch(schedule.batch_size, runtime.rank, runtime.world_size, most)
        if config.skip_dropped_paths and not skip_dropped_paths(objective.network):
            say("--skip_dropped_paths changes nothing here: it is for a ViT with --drop_path.")
        compiled = _should_compile(config, runtime, plan, schedule)
        graphs = runtime.on_gpu and config.gpu.graphs
        # A replay would overwrite the gradients that earlier parts left.
        require(not graphs or (compiled and len(parts) == 1), "--gpu.graphs needs --compile, and no accumulation.")
        summary = summarise(config, runtime, plan, schedule, batches.early_sizes, parts, compiled)
        for name, text in summary.items():
            say(f"{name:10} {text}")
        unreadable = Unreadable(sum(sampler.source.count for sampler in plan.samplers), config.max_unreadable)
        by_default = math.ceil(max(schedule.steps_per_epoch, schedule.steps / _VALIDATIONS))
        job = Job(
            name=plan.stage,
            schedule=schedule,
            parts=parts,
            load=partial(batches.load, parts=parts, workers=runtime.workers, pin=runtime.on_gpu),
            prepare=plan.prepare,
            note_unreadable=unreadable.add,
            model_json=json.dumps(spec.to_json()),
            validate=plan.validate,
            validate_every=config.validate_every or by_default,
        )
        stack.enter_context(runtime.tracking(config.tracker, folder.path, shareable_settings(config)))
        learner = Learner(objective, config.optim, runtime, config.ema, compiled, graphs)
        loop = Loop(job, learner, config, runtime, folder)
        loop.run()
        unreadable.summarise()
        if loop.best:
            say(f"Keeping the weights of step {loop.best['step']}, which validated best.")
        with torch.compiler.set_stance("force_eager"):
            findings = plan.conclude(folder)
        runtime.on_first(partial(_finish, config, plan, folder, schedule, summary, findings, unreadable.files))
    say(f"Model: {folder.model}  Report: {folder.report}")
    return folder


def _schedule(config: TrainConfig, plan: Plan, nvjpeg: bool) -> tuple[Schedule, TrainingBatches]:
    first, spec = plan.samplers[0], plan.start.model.spec
    per_epoch = plan.steps_per_epoch or first.source.count / first.rows
    require(config.steps or config.epochs, "Give the length of the run, with --epochs or --steps.")
    steps = config.steps or max(1, math.ceil((config.epochs or 0) * per_epoch - 1e-9))
    phases = len(config.early_sizes) + 1
    early = [
        (steps * n // phases, _scaled(spec.image_size, height, plan)) for n, height in enumerate(config.early_sizes, 1)
    ]
    batches = TrainingBatches(
        plan.samplers, spec.image_size, config.crop, len(spec.classes), config.seed, early, plan.replayed_steps, nvjpeg
    )
    return Schedule(config.optim, sum(sampler.rows for sampler in plan.samplers), steps, per_epoch), batches


def _scaled(full: Size, height: int, plan: Plan) -> Size:
    patch = plan.start.model.network.patch_embed.patch_size[0]
    height = min(height, full[0])
    return max(2, round(height / patch)) * patch, max(2, round(full[1] * height / full[0] / patch)) * patch


def _recompute_activations(objective: Any) -> None:
    for module in objective.children():
        if hasattr(module, "set_grad_checkpointing"):
            try:
                module.set_grad_checkpointing(True)
            except AssertionError:
                raise MaekitError("timm has no --activation_checkpointing for this backbone.") from None


def _should_compile(config: TrainConfig, runtime: Runtime, plan: Plan, schedule: Schedule) -> bool:
    if config.compile is not None:
        require(
            not config.compile or can_compile(runtime), "--compile needs g++ and Python's headers, and on a GPU Triton."
        )
        return config.compile
    work = schedule.steps * schedule.batch_size * plan.start.model.parameter_count / runtime.world_size
    sizes = 1 + len(set(config.early_sizes))  # each is compiled on its own
    return work / sizes > _WORTH_COMPILING[runtime.device.type] and can_compile(runtime)


def _finish(
    config: TrainConfig,
    plan: Plan,
    folder: RunFolder,
    schedule: Schedule,
    summary: dict[str, str],
    findings: Report,
    unreadable: dict[str, str],
) -> None:
    spec, records = plan.start.model.spec, folder.metrics()
    if not findings.results and (loss := records[-1]["loss"]) is not None:
        findings = replace(findings, results={"loss": loss})
    entry = {
        "stage": plan.stage,
        "images": sum(sampler.source.count for sampler in plan.samplers),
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
