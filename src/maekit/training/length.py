"""From --minutes to a number of steps, by timing a few real ones and then undoing them."""

import copy
import time
from contextlib import closing
from dataclasses import replace

import torch

from maekit.common.clock import seconds_left
from maekit.common.console import announced, say
from maekit.data.images.geometry import Size
from maekit.training.trainer import Trainer

_TIMED_SHARE, _LONGEST_TIMING = 0.03, 20.0  # of the run, and in seconds
_FEWEST_TIMED = 2
_SCORING_COST = 0.4  # of an image, as a share of training on it
_CLOSING_SECONDS = 2.0  # for the last checkpoint, the report and the model


def steps_that_fit(trainer: Trainer, minutes: float) -> int:
    method, runtime, state = trainer.method, trainer.runtime, trainer.state
    sizes = [*(size for _, size in trainer.loader.early_sizes), trainer.loader.preprocessing.size]
    before = copy.deepcopy(state.state_dict())
    with announced("Timing a few steps, to see how many fit."):
        timing = min(_LONGEST_TIMING, 60 * minutes * _TIMED_SHARE) / len(sizes)
        seconds = [_step_seconds(trainer, size, timing) for size in sizes]
    state.load_state_dict(before)
    trainer.unreadable_since_log.clear()
    state.skipped_in_a_row.zero_()

    step = sum(seconds) / len(seconds) * (1 + method.further_training)  # each size gets an equal part of the steps
    scoring = seconds[-1] / trainer.schedule.batch_size * _SCORING_COST
    validation = scoring * method.val.count + method.further_validation if method.val else 0
    left = seconds_left(minutes) - _CLOSING_SECONDS - scoring * method.closing_images
    steps = round(left / step)
    for _ in range(3):  # the number of validations depends on the length
        trainer.set_length(max(1, steps))
        steps = round((left - validation * -(-trainer.schedule.steps // trainer.validate_every)) / step)
    steps = min(runtime.gather(steps))
    if steps < 1:
        say(f"--minutes {minutes:g} leaves no time after reading the data and the model, so the run has one step.")
    return max(1, steps)


def _step_seconds(trainer: Trainer, size: Size, timing: float) -> float:
    runtime = trainer.runtime
    loader = replace(trainer.loader, preprocessing=replace(trainer.loader.preprocessing, size=size), early_sizes=())

    def timed(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            trainer.train_step(batches)
        if runtime.on_gpu:
            torch.cuda.synchronize()
        return max(runtime.gather(time.perf_counter() - started)) / count

    loading = loader.load(range(2**62), trainer.placement.microbatches, runtime.workers, runtime.on_gpu)
    with closing(loading) as batches:
        timed(1)  # it compiles, and waits for the first images
        return timed(max(_FEWEST_TIMED, round(timing / timed(1))))
