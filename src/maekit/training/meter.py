"""What is logged: sums that stay on the device between log steps, and the time that the steps took."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from maekit.data.batch import Batch
from maekit.runtime.devices import Runtime


class Meter:
    def __init__(self, runtime: Runtime, batch_size: int, seconds_before: float) -> None:
        self.runtime, self.batch_size = runtime, batch_size
        self.unreadable: dict[str, str] = {}
        self._started = time.perf_counter() - seconds_before
        self._reset()

    @property
    def seconds(self) -> float:
        """Spent on the whole run so far, over all its restarts."""
        return time.perf_counter() - self._started

    def wait_for(self, batches: Iterator[Batch]) -> Batch:
        started = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - started
        self.unreadable |= batch.unreadable
        return batch

    def add_step(self, values: dict[str, Tensor], applied: Tensor) -> None:
        """Skipped steps are counted, and left out of the means."""
        for name, value in values.items():
            self._sums[name] += torch.where(applied, value, 0)
        self._sums["applied"] += applied
        self._steps += 1

    def read(self) -> dict[str, Any]:
        """Means over all processes since the last reading. This waits for the device."""
        totals = self.runtime.accelerator.reduce(torch.stack(list(self._sums.values())), "mean").tolist()
        sums, elapsed = dict(zip(self._sums, totals, strict=True)), time.perf_counter() - self._since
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
        self._steps, self._waited, self._since = 0, 0.0, time.perf_counter()
