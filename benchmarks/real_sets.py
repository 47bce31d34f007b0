"""The four real data sets, and the tuned timm fine-tune that is the peer on them.

Each set has `photos/`, the draws `labelled_0/` to `labelled_2/`, `all_labels/`, `tuning/` and `test/`. Whatever is
already in the results folder is reused, so a long benchmark can be stopped and started again.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import maekit
from benchmarks import timm_finetune
from benchmarks.race import command_seconds
from maekit.common.console import show_table

SETS = ("clothing", "solar", "scenes", "signs")
VIT_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
PEER_RATES, PEER_STEPS = (3e-5, 1e-4, 3e-4), (50, 150)


class Attempt(NamedTuple):
    size: int
    lr: float
    steps: int
    zero_head: bool = True


@dataclass(frozen=True)
class Peer:
    """timm's fine-tune, with the rate, and then the length and head, that do best on `tuning/` for the first draw."""

    data: Path
    weights: str
    size: int
    results: Path

    def settings(self) -> Attempt:
        def best_of(attempts: Iterable[Attempt]) -> Attempt:
            return max(attempts, key=lambda attempt: self.top1(0, attempt, "tuning"))

        best = best_of(Attempt(self.size, lr, PEER_STEPS[0]) for lr in PEER_RATES)
        return best_of(best._replace(steps=steps, zero_head=zero) for steps in PEER_STEPS for zero in (True, False))

    def test_top1(self, draw: int) -> float:
        return self.top1(draw, self.settings(), "test")

    def seconds(self, scratch: Path) -> float:
        flags = {"weights": self.weights, "data": self.data / "labelled_0", **self.settings()._asdict()}
        return command_seconds("-m", "benchmarks.timm_finetune", *as_flags(flags | {"out": scratch / "peer.pt"}))

    def top1(self, draw: int, attempt: Attempt, split: str) -> float:
        size, lr, steps, zero_head = attempt
        name = "-".join(map(str, (Path(self.weights).name, self.data.name, draw, *attempt)))
        trained = self.results / "timm" / f"{name}.pt"
        if not trained.exists():
            timm_finetune.finetune(self.weights, size, self.data / f"labelled_{draw}", lr, steps, trained, zero_head)
        return timm_finetune.top1(self.weights, size, trained, self.data / split)


def lightly_encoder(
    python: Path, student: str, teacher: str, data: Path, minutes: float, results: Path, pretrained: bool = True
) -> Path:
    """lightly-train's distillation on a set's `photos/`, for as many steps as fit. `python` must have it installed."""
    name = f"lightly-{Path(student).name}-{minutes:g}-{data.name}-{'published' if pretrained else 'random'}"
    steps, folder = results / f"{name}.steps", results / name
    flags = {"student": student, "teacher": teacher, "data": data / "photos", "pretrained": pretrained}
    results.mkdir(parents=True, exist_ok=True)
    for job, out in (("steps_in", steps), ("distill", folder)):
        if not out.exists():
            own = {"minutes": minutes} if out == steps else {"steps": steps.read_text()}
            command = [python, "-m", "benchmarks.lightly_distill", job, *as_flags(flags | own | {"out": out})]
            subprocess.run(command, check=True)
    return folder


def as_flags(settings: dict) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def stated(model: Path) -> dict[str, float]:
    return json.loads((model / "config.json").read_text())["maekit"]["lineage"][-1]["results"]


def tested(model: Path, data: Path) -> dict[str, float]:
    stored = model.parent / "test.json"
    if not stored.exists():
        stored.write_text(json.dumps(maekit.evaluate(model=model, data=data / "test").to_json()))
    return json.loads(stored.read_text())


HONESTY = ["stated", "low", "high", "holds the test, %", "calibration error", "test"]


def honesty(model: Path, data: Path) -> tuple[float, ...]:
    said, found = stated(model), tested(model, data)
    holds = 100 * (said["top1_low"] <= found["top1"] <= said["top1_high"])
    return said["top1"], said["top1_low"], said["top1_high"], holds, found["calibration_error"], found["top1"]


def empty_cache(scratch: str) -> dict[str, str]:
    return os.environ | {"MAEKIT_CACHE": f"{scratch}/cache"}


def show_with_means(header: list[str], rows: list[tuple]) -> None:
    means = ("mean", *map(fmean, list(zip(*rows, strict=True))[1:]))
    show_table(header, [(title, *(f"{value:.1f}" for value in values)) for title, *values in [*rows, means]])


def timed_once(command: str, out: Path, **flags: object) -> float:
    """The minutes of a whole maekit command from an empty cache. A run that has finished is not repeated."""
    if not (record := out / "seconds").exists():
        assert not out.exists(), f"{out} was interrupted, so its time is unknown. Delete it."
        with tempfile.TemporaryDirectory() as scratch:
            words = as_flags(flags | {"out": out})
            record.write_text(str(command_seconds("-m", "maekit", command, *words, env=empty_cache(scratch))))
    return float(record.read_text()) / 60
