"""Every command, through the command line and the API, on inputs unlike those of the other benchmarks."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import maekit
from benchmarks.race import command_seconds
from maekit.common.console import show_table
from maekit.data.sources.listing import Listing

# Images, classes, their format and size, and the steps of each training stage.
_INPUTS = {"small": (60, 3, "png", (75, 50), 2), "large": (20_000, 500, "jpg", (160, 120), 20)}


def main(photos: Path, inputs: tuple[str, ...] = tuple(_INPUTS)) -> None:
    """Time each command in a new process, and as a function in a process that has imported it.

    Args:
        photos: Full-size photos, from which the inputs are cut.
        inputs: small, large or both.
    """
    table: dict[str, list[str]] = {"--help": [f"{command_seconds('-m', 'maekit', '--help'):.1f}", "-"] * len(inputs)}
    for name in inputs:
        *shape, steps = _INPUTS[name]
        with tempfile.TemporaryDirectory() as scratch:
            images = _cut_up(photos, Path(scratch, "images"), *shape)
            by_command, by_function = (_commands(images, Path(scratch, door), steps) for door in ("command", "api"))
            for (stage, flags), (_, keywords) in zip(by_command, by_function, strict=True):
                command = command_seconds("-m", "maekit", stage, *(f"--{flag}={v}" for flag, v in flags.items()))
                function, started = getattr(maekit, stage), time.perf_counter()
                function(**keywords)
                table.setdefault(stage, []).extend((f"{command:.1f}", f"{time.perf_counter() - started:.1f}"))
    columns = [f"{name}, {door}" for name in inputs for door in ("command", "function")]
    show_table(["seconds", *columns], [(stage, *cells) for stage, cells in table.items()])


def _commands(images: Path, out: Path, steps: int) -> Iterator[tuple[str, dict[str, Any]]]:
    training, applied = {"config": "tiny32", "steps": steps, "batch_size": 32}, {"model": out / "d", "data": images}
    yield "shard", {"data": images, "out": out / "shards"}
    yield "mae", {"data": out / "shards", "out": out / "m", **training}
    yield "simmim", {"data": out / "shards", "out": out / "s", **training}
    yield "classify", {"data": images, "init": out / "m", "out": out / "c", **training}
    yield "distill", {"data": images, "teacher": out / "c", "out": out / "d", **training}
    yield "evaluate", applied
    yield "probe", applied
    yield "predict", {**applied, "out": out / "labels.csv"}
    yield "embed", {**applied, "out": out / "features.parquet"}
    yield "export", {"model": out / "d", "format": "onnx", "out": out / "model.onnx"}


def _cut_up(photos: Path, out: Path, count: int, classes: int, ending: str, size: tuple[int, int]) -> Path:
    whole = [Image.open(photos / file).convert("RGB") for file in itertools.islice(Listing(photos).images, 50)]
    for number, (x, y) in enumerate(np.random.default_rng(0).random((count, 2))):
        photo, folder = whole[number % classes % len(whole)], out / f"class{number % classes}"
        left, top = int(x * (photo.width - size[0])), int(y * (photo.height - size[1]))
        folder.mkdir(parents=True, exist_ok=True)
        photo.crop((left, top, left + size[0], top + size[1])).save(folder / f"{number}.{ending}")
    return out
