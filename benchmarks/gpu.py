"""Whole MAE runs from JPEG shards, with each of the `--gpu` settings in turn."""

import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import maekit
from benchmarks.race import command_seconds
from maekit.common.console import say, show_table
from maekit.training.gpu import GpuConfig
from maekit.training.run_folder import RunFolder


def main(
    shards: Path, recipes: tuple[str, ...] = ("vit_base", "vit_base_fast"), batch: int = 256, steps: int = 200
) -> None:
    """Time each recipe over its schedule, loading included.

    Args:
        shards: Packed photos, at least a batch of them.
        recipes: MAE recipes.
        batch: A batch that fits on the GPU at once.
        steps: The length of each run.
    """
    show_table(["recipe", "--gpu", "images/s", "gain"], _rows(shards, recipes, batch, steps))


def _rows(shards: Path, recipes: tuple[str, ...], batch: int, steps: int) -> Iterator[tuple[str, ...]]:
    for recipe in recipes:
        sizes = len(maekit.mae.configure({"config": recipe}).early_sizes) + 1
        plain = 0.0
        for setting in (None, *(field.name for field in fields(GpuConfig))):
            with tempfile.TemporaryDirectory() as out:
                flags = f"--config {recipe} --batch_size {batch} --steps {steps} --log_every 5 --compile true".split()
                flags += [f"--gpu.{setting}=true"] if setting else []
                command_seconds("-m", "maekit", "mae", "--data", shards, "--out", out, *flags)
                speeds = [record["images_per_s"] for record in RunFolder(Path(out)).metrics()]
            each = len(speeds) // sizes  # the median at each image size leaves out its compilation
            medians = [statistics.median(speeds[n * each : (n + 1) * each]) for n in range(sizes)]
            speed = statistics.harmonic_mean(medians)
            plain = plain or speed
            say(f"{recipe}, {setting or 'plain'}: {speed:,.1f} images/s")
            yield recipe, setting or "-", f"{speed:,.1f}", f"{speed / plain:.2f}x"
