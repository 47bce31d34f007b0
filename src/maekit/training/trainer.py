"""The one training loop."""

import math
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from accelerate.utils import broadcast
from torch import nn

from maekit.common.console import Bar, say
from maekit.common.errors import MaekitError, Stopped, require, require_positive
from maekit.data.batch import Batch, Batches
from maekit.models.checkpoint import read_tensors
from maekit.runtime.cuda import GpuConfig, mover
from maekit.runtime.devices import DeviceConfig, Runtime
from maekit.runtime.signals import SaveSignals
from maekit.training.checkpoints import Checkpoints
from maekit.training.meter import Meter
from maekit.training.optim.optimiser import OptimConfig, Schedule
from maekit.training.run_folder import RunFolder
from maekit.training.state import Learner

_MOST_SKIPPED_IN_A_ROW = 20  # fp16 needs up to 16 to find its loss scale


@dataclass(frozen=True, kw_only=True)
class LoopConfig(DeviceConfig):
    seed: int = 0
    optim: OptimConfig = field(default_factory=OptimConfig)
    ema: float | None = None
    """The decay of a moving average of the weights, which is then what is validated and saved."""
    log_every: int | None = None
    """Steps between lines of metrics.jsonl. By default at most 50."""
    save_every: int | None = None
    """Steps between checkpoints."""
    save_minutes: float = 10.0
    """Minutes between checkpoints, whatever the steps."""
    keep_checkpoints: int = 3
    tracker: Literal["tensorboard", "wandb", "mlflow"] | None = None
    """Also send the metrics there."""
    gpu: GpuConfig = field(default_factory=GpuConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "log_every", "save_every", "save_minutes", "keep_checkpoints")
        require(self.seed >= 0, "--seed cannot be negative.")
        require(self.ema is None or 0 < self.ema < 1, "--ema must be between 0 and 1, or null for none.")


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, float]
    merit: tuple[float, ...] | None  # the weights with the greatest are kept; without it, the last


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    schedule: Schedule
    parts: Sequence[slice]  # this process's rows of the global batch
    load: Callable[[range], Batches]  # one batch per step and part
    prepare: Callable[[Batch], Batch]  # on the device, from uint8 to what the objective takes
    note_unreadable: Callable[[Mapping[str, str]], None]
    model_json: str  # lets a checkpoint be opened as a model
    validate: Callable[[nn.Module], Validation] | None = None
    validate_every: int = 1


class Loop:
    def __init__(self, job: Job, learner: Learner, config: LoopConfig, runtime: Runtime, folder: RunFolder) -> None:
        self.job, self.learner, self.config, self.runtime, self.folder = job, learner, config, runtime, folder
        self.checkpoints = Checkpoints(folder.checkpoints, config.keep_checkpoints)
        self.best: dict[str, Any] | None = None  # in every checkpoint, so that pruning cannot lose it
        self.step, self._status = 0, ""
        self._to_device = mover(runtime.device, config.gpu)

    def run(self) -> None:
        """Resume if there is a checkpoint, train to the end, and leave the best weights in the objective's network."""
        job, config, steps = self.job, self.config, self.job.schedule.steps
        meter = Meter(self.runtime, job.schedule.batch_size, self._resume())
        log_every = config.log_every or max(1, min(50, steps // 50))
        with (
            SaveSignals(self.runtime, config.save_minutes * 60) as requests,
            closing(job.load(range(self.step, steps))) as batches,
            Bar(job.name, steps, self.step) as bar,
        ):
            while self.step < steps:
                self._learn(batches, meter)
                bar.advance()
                stop, save = requests.poll()
                last = self.step == steps
                validate = job.validate is not None and (last or self.step % job.validate_every == 0)
                if validate or last or self.step % log_every == 0:
                    self._log(meter, validate)
                bar.note(self._status, always=validate or last)
                if stop or save or last or (config.save_every and self.step % config.save_every == 0):
                    self._save(meter)
                if stop and not last:
                    break
            self.runtime.on_first(self.checkpoints.wait)
        if self.step < steps:
            raise Stopped(
                f"Stopped by {signal.Signals(stop).name} at step {self.step}. The same command resumes.", stop
            )
        kept = self.best["weights"] if self.best else self.learner.network.state_dict()
        finite = all(tensor.isfinite().all() for tensor in kept.values())
        require(finite, "The weights are not finite, so no model was saved. Try a lower --optim.lr.")
        self.learner.objective.network.load_state_dict(kept)

    def _resume(self) -> float:
        """Returns the seconds already spent."""
        seconds = 0.0
        if file := self.runtime.on_first(self.checkpoints.newest_whole):
            require(os.path.exists(file), f"This machine cannot see {file}. All machines must share --out.")
            state = read_tensors(file)
            self.learner.load_state_dict(state)
            self.step, self.best, seconds = state["step"], state["best"], state["seconds"]
            say(f"Resuming from step {self.step}.")
        self.runtime.on_first(lambda: self.folder.forget_after(self.step))
        return seconds

    def _learn(self, batches: Iterator[Batch], meter: Meter) -> None:
        job = self.job
        # Only drop path and dropout use torch's generator. Seeding it anew each step leaves no state to save.
        seed = np.random.SeedSequence([self.config.seed, self.step, self.runtime.rank]).generate_state(1)[0]
        (torch.cuda.manual_seed if self.runtime.on_gpu else torch.default_generator.manual_seed)(int(seed))
        parts = (job.prepare(self._to_device(meter.wait_for(batches))) for _ in job.parts)
        values = self.learner.step(parts, len(job.parts), job.schedule.batch_size, self.step, job.schedule(self.step))
        meter.add_step(values, values["grad_norm"].isfinite())
        self.step += 1

    def _log(self, meter: Meter, validate: bool) -> None:
        schedule = self.job.schedule
        record: dict[str, Any] = {
            "step": self.step,
            "epoch": round(self.step / schedule.steps_per_epoch, 3),
            "lr": schedule(self.step - 1),
        }
        record |= meter.read()
        for found in self.runtime.gather(meter.unreadable):
            self.job.note_unreadable(found)
        meter.unreadable = {}
        self._require_progress()
        loss = math.nan if record["loss"] is None else record["loss"]
        self._status = f"loss {loss:.4f}  {record['images_per_s']:,.1f} images/s  data wait {record['data_wait']:.0%}"
        if validate:
            metrics = self._validate()
            record |= {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            self._status += "  {} {:.2f}".format(*next(iter(metrics.items())))
        if self.runtime.rank == 0:
            self.checkpoints.check()
            self.folder.record(record)
            self.runtime.accelerator.log({name: v for name, v in record.items() if v is not None}, step=self.step)

    def _validate(self) -> dict[str, float]:
        assert self.job.validate is not None
        network = self.learner.network
        # Batch norms' statistics, and whatever was made from them, differ between processes.
        broadcast(
            [
                tensor
                for tensor in network.state_dict().values()
                if tensor.is_floating_point() and tensor.is_contiguous()
            ]
        )
        with torch.compiler.set_stance("force_eager"):  # too little work to repay compiling it
            result = self.job.validate(network)
        self.runtime.tune(self.learner.objective.train(), training=True)
        merit = result.merit
        if merit and all(map(math.isfinite, merit)) and (self.best is None or merit > self.best["merit"]):
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
            self.best = {"step": self.step, "merit": merit, "weights": weights}
        return result.metrics

    def _save(self, meter: Meter) -> None:
        # Weights that give no finite gradient must not push good checkpoints out.
        if not self._require_progress() and self.runtime.rank == 0:
            extras = {"step": self.step, "seconds": meter.seconds, "best": self.best, "model": self.job.model_json}
            self.checkpoints.save(self.step, self.learner.state_dict() | extras)

    def _require_progress(self) -> bool:
        """Stop a run that has diverged. Returns whether it may be diverging."""
        skipped, steps = int(self.learner.skipped_in_a_row), self.job.schedule.steps
        suspect = skipped > 0 and self.runtime.precision != "fp16"  # where an odd skip is routine
        ends_diverged = suspect and skipped > 1 and self.step == steps
        if skipped >= min(_MOST_SKIPPED_IN_A_ROW, steps) or ends_diverged:
            self.runtime.on_first(self.checkpoints.wait)
            raise MaekitError(
                f"The gradient has not been finite for {skipped} steps, up to step {self.step}. "
                "The last good checkpoint is intact. Try a lower --optim.lr, or --optim.clip 1."
            )
        return suspect
