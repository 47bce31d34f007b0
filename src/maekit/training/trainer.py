"""The one training loop. It owns precision, accumulation, the schedule, compilation, logging and checkpoints."""

import json
import math
import os
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast

from maekit.common.console import Bar, announced, say
from maekit.common.errors import MaekitError, Stopped, require
from maekit.data.batch import Batch
from maekit.data.images.unreadable import Unreadable
from maekit.models.checkpoint import VERSION_KEY, read_tensors
from maekit.runtime.signals import SaveSignals
from maekit.training.checkpoints import Checkpoints
from maekit.training.compilation import compile_blocks
from maekit.training.gpu import to_device
from maekit.training.meter import Forecast, Meter
from maekit.training.method import Method, Validation
from maekit.training.run_folder import RunFolder
from maekit.training.setup import make_loader, make_schedule, place_on_device, share_between_processes
from maekit.training.state import TrainState
from maekit.training.trackers import Log

_MAX_SKIPPED_IN_A_ROW = 20  # fp16 needs up to 16 to find its loss scale
_VALIDATIONS = 10


class Trainer:
    """Trains any `Method`, from the newest checkpoint in the folder if there is one."""

    def __init__(self, stage: str, method: Method, folder: RunFolder) -> None:
        self.stage = stage
        self.method = method
        self.folder = folder
        self.config = config = method.config
        self.runtime = runtime = method.runtime

        self.schedule = make_schedule(method)
        self.set_length(self.schedule.steps)
        self.placement = place_on_device(method, self.schedule)
        self.state = TrainState(method.objective, config.optim, runtime, method.ema)
        if self.placement.compiled:  # after the EMA has copied the network
            compile_blocks(method.objective, runtime, self.placement.cuda_graphs)
        self.forward = share_between_processes(method.objective, runtime)
        self.checkpoints = Checkpoints(folder.checkpoints, config.keep_checkpoints)

        self.meter = Meter(self.schedule.batch_size)
        self.track: Log | None = None  # steps before `train` are a rehearsal, and leave no record
        self._bar = Bar(stage, 0, hidden=True)
        self.unreadable = Unreadable(sum(sampler.source.count for sampler in method.samplers), config.max_unreadable)
        self.unreadable_since_log: dict[str, str] = {}

    def set_length(self, steps: int) -> None:
        config = self.config
        self.schedule = replace(self.schedule, steps=steps)
        self.loader = make_loader(self.method, steps)
        self.log_every = config.log_every or max(1, min(50, steps // 50))
        self.validate_every = config.validate_every or math.ceil(
            max(self.schedule.steps_per_epoch, steps / _VALIDATIONS)
        )

    def train(self, track: Log) -> None:
        """Train to the end, and leave the weights to keep in the objective's network."""
        config, runtime, state = self.config, self.runtime, self.state
        self.track = track
        with announced("Checking and reading the newest checkpoint."):
            self.meter = Meter(self.schedule.batch_size, self._resume())
        self._saved_step = state.step
        steps = range(state.step, self.schedule.steps)
        forecast = Forecast(self._work_left(steps), silent=config.is_timed or self.method.is_trial)
        stop_signal = 0
        with (
            SaveSignals(runtime, config.save_minutes * 60) as signals,
            closing(self.loader.load(steps, self.placement.microbatches, runtime.workers, runtime.on_gpu)) as batches,
            Bar(self.stage, steps.stop, steps.start) as self._bar,
        ):
            for step in steps:
                with self._announced_if_slow(step, steps.start):
                    self.train_step(batches)
                forecast.advance(self._work(step))
                stop_signal, save_is_due = signals.poll()
                if stop_signal:
                    say(f"Saving step {state.step} before stopping (process {os.getpid()}). Ctrl-C again ends it now.")
                if stop_signal or save_is_due or self._is_due(config.save_every):
                    self._save()
                if stop_signal:
                    break
            runtime.on_first(self.checkpoints.wait)
        if stop_signal and (state.step < steps.stop or self.method.further_training):
            cause = signal.Signals(stop_signal).name
            raise Stopped(f"Stopped by {cause} at step {state.step}. The same command resumes.", stop_signal)
        state.load_final_weights()

    def train_step(self, batches: Iterator[Batch]) -> None:
        """One optimiser step. Unless it logs, nothing here waits for the device."""
        runtime, state, meter = self.runtime, self.state, self.meter
        self._begin_step()
        for rows in self.placement.microbatches:
            with meter.waiting_for_data(), self._saving_if_data_fails():
                batch = next(batches)  # decoded and cropped, from 0 to 255
            self.unreadable_since_log |= batch.unreadable
            batch = to_device(batch, runtime.device, self.placement.copy_stream)
            batch = self.method.prepare(batch, state)  # augmented and normalised

            weight = len(batch) * runtime.world_size / self.schedule.batch_size
            is_last = rows == self.placement.microbatches[-1]  # gradients cross between processes only then
            with nullcontext() if is_last or runtime.world_size == 1 else self.forward.no_sync():
                with runtime.autocast(self.placement.precision):
                    losses = self.forward(batch)
                state.optimiser.backward(losses["loss"] * weight)
            meter.add_microbatch(losses, weight)

        lr = self.schedule(state.step)
        grad_norm = state.update(lr)
        self.method.end_step()
        meter.end_step(grad_norm)
        self._bar.advance()

        validate = self.method.val is not None and self._is_due(self.validate_every)
        if self.track and (validate or self._is_due(self.log_every)):
            self._log(lr, validate, self.track)

    @contextmanager
    def _saving_if_data_fails(self) -> Iterator[None]:
        try:
            yield
        except (MaekitError, OSError):
            # Every process holds the whole state, so the one that fails saves.
            if self.track and self.state.step > self._saved_step:
                self.state.abandon_step()
                self._write_checkpoint()
            self.checkpoints.wait()
            raise

    def _announced_if_slow(self, step: int, first_step: int) -> AbstractContextManager[None]:
        """The first step at each image size is the slow one."""
        if step != first_step and all(step != end for end, _ in self.loader.early_sizes):
            return nullcontext()
        work = "compiling the model, which can take minutes" if self.placement.compiled else "computing them"
        return announced(f"Step {step + 1} is loading its images and {work}.")

    def _work(self, step: int) -> int:
        """In pixels, which a step's time about follows."""
        return math.prod(self.loader.size_at(step))

    def _work_left(self, steps: range) -> float:
        sampled = steps[:: len(steps) // 1000 + 1]
        mean = sum(map(self._work, sampled)) / max(1, len(sampled))
        return mean * (len(steps) + self.method.further_training * steps.stop)

    def _begin_step(self) -> None:
        # Only drop path and dropout use torch's generator. Seeding it anew each step leaves no state to save.
        seed = np.random.SeedSequence([self.config.seed, self.state.step, self.runtime.rank]).generate_state(1)[0]
        (torch.cuda.manual_seed if self.runtime.on_gpu else torch.default_generator.manual_seed)(int(seed))
        if self.placement.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        self.state.begin_step()

    def _is_due(self, every: int | None) -> bool:
        """Everything is due at the last step."""
        return self.state.step == self.schedule.steps or (every is not None and self.state.step % every == 0)

    def _log(self, lr: float, validate: bool, track: Log) -> None:
        step = self.state.step
        record: dict[str, Any] = {"step": step, "epoch": round(step / self.schedule.steps_per_epoch, 3), "lr": lr}
        record |= self.meter.read()
        for found in self.runtime.gather(self.unreadable_since_log):
            self.unreadable.add(found)
        self.unreadable_since_log = {}
        self._stop_if_diverged()

        loss = math.nan if record["loss"] is None else record["loss"]
        status = f"loss {loss:.4f}  {record['images_per_s']:,.1f} images/s  data wait {record['data_wait']:.0%}"
        if validate:
            result = self._validate()
            record |= {name: value if math.isfinite(value) else None for name, value in result.metrics.items()}
            status += f"  {result.note}"
        self._bar.note(status, always=validate or step == self.schedule.steps)
        if self.runtime.rank == 0:
            self.checkpoints.check()
            self.folder.record(record)
            track(record)

    def _validate(self) -> Validation:
        network = self.state.network
        # Batch norms' statistics, and whatever was made from them, differ between processes.
        tensors = network.state_dict().values()
        broadcast([tensor for tensor in tensors if tensor.is_floating_point() and tensor.is_contiguous()])
        with torch.compiler.set_stance("force_eager"), self._saving_if_data_fails():  # too little to repay compiling
            result = self.method.validate(network)
        self.runtime.choose_kernels(self.state.objective.train(), training=True)
        self.state.keep_if_best(result.score)
        return result

    def _resume(self) -> float:
        """Returns the seconds already spent."""
        seconds = 0.0
        if file := self.runtime.on_first(self.checkpoints.newest_whole):
            require(os.path.exists(file), f"This machine cannot see {file}. All machines must share --out.")
            stored = read_tensors(file)
            self.state.load_state_dict(stored)
            seconds = stored["seconds"]
            say(f"Resuming from step {self.state.step}.")
        self.runtime.on_first(lambda: self.folder.forget_after(self.state.step))
        return seconds

    def _save(self) -> None:
        self._stop_if_diverged()
        self._saved_step = self.state.step
        if self.runtime.rank == 0:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        # Weights that give no finite gradient must not push good checkpoints out.
        if not self._may_be_diverging():
            spec = self.state.objective.spec  # so that a checkpoint opens as a model
            described = {"model": json.dumps(spec.to_json()), VERSION_KEY: spec.format_version}
            self.checkpoints.save(
                self.state.step, self.state.state_dict() | described | {"seconds": self.meter.seconds}
            )

    def _may_be_diverging(self) -> bool:
        return bool(self.state.skipped_in_a_row) and self.runtime.precision != "fp16"  # where an odd skip is routine

    def _stop_if_diverged(self) -> None:
        skipped = int(self.state.skipped_in_a_row)
        ends_diverged = skipped > 1 and self.state.step == self.schedule.steps and self._may_be_diverging()
        if ends_diverged or skipped >= min(_MAX_SKIPPED_IN_A_ROW, self.schedule.steps):
            self.runtime.on_first(self.checkpoints.wait)
            raise MaekitError(
                f"The gradient has not been finite for {skipped} steps, up to step {self.state.step}. "
                "The last good checkpoint is intact. Try a lower --optim.lr, or --optim.clip 1."
            )
