"""What is logged: sums that stay on the device between log steps, and the time that the steps took."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from accelerate.utils import reduce
from torch import Tensor

from maekit.common.console import say

_FORECAST_AFTER = 4  # seconds


class Meter:
    def __init__(self, batch_size: int, seconds_before: float = 0.0) -> None:
        self.batch_size = batch_size
        self._started = time.perf_counter() - seconds_before
        self._this_step: dict[str, Any] = defaultdict(float)
        self._reset()

    @property
    def seconds(self) -> float:
        """Spent on the whole run so far, over all its restarts."""
        return time.perf_counter() - self._started

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._waited += time.perf_counter() - started

    def add_microbatch(self, losses: dict[str, Tensor], weight: float) -> None:
        for name, loss in losses.items():
            self._this_step[name] += loss.detach() * weight

    def end_step(self, grad_norm: Tensor) -> None:
        """Skipped steps are counted, and left out of the means."""
        applied = grad_norm.isfinite()
        for name, value in (self._this_step | {"grad_norm": grad_norm}).items():
            self._sums[name] += torch.where(applied, value, 0)
        self._sums["applied"] += applied
        self._steps += 1
        self._this_step.clear()

    def read(self) -> dict[str, Any]:
        """Means over all processes since the last reading. This waits for the device."""
        totals = reduce(torch.stack(list(self._sums.values())), "mean").tolist()
        elapsed = time.perf_counter() - self._since
        sums = dict(zip(self._sums, totals, strict=True))
        applied = round(sums.pop("applied"))
        record = {name: total / applied if applied and math.isfinite(total) else None for name, total in sums.items()}
        record |= {
            "images_per_s": round(self._steps * self.batch_size / elapsed, 2),
            "data_wait": round(self._waited / elapsed, 4),
            "seconds": round(self.seconds, 2),
        }
        if applied < self._steps:
            record["skipped"] = self._steps - applied
        self._reset()
        return record

    def _reset(self) -> None:
        self._sums: dict[str, Any] = defaultdict(float)
        self._steps = 0
        self._waited = 0.0
        self._since = time.perf_counter()


class Forecast:
    """Says once how long a run should take, as soon as its pace is known."""

    def __init__(self, work: float, silent: bool) -> None:
        self._work_left = work
        self._has_spoken = silent
        self._timed_work = 0.0
        self._since: float | None = None

    def advance(self, work: float) -> None:
        self._work_left -= work
        if self._since is None:  # the first step is not typical
            self._since = time.perf_counter()
            return
        self._timed_work += work
        if not self._has_spoken and (elapsed := time.perf_counter() - self._since) > _FORECAST_AFTER:
            self._has_spoken = True
            left = timedelta(seconds=round(self._work_left * elapsed / self._timed_work))
            say(f"Training should take about {left} more. --minutes sets another length.")
