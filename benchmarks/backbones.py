"""Time and memory of a training step against image size, for ViT-S and Swin-T."""

import time
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.race import ON_GPU, own_process, peak_memory
from benchmarks.step import new_model, training_round
from maekit.common.console import show_table
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.spec import ModelSpec
from maekit.objectives.classification import Classification, LabelLoss

_MODELS = {"ViT-S/16": "vit_small_patch16_224", "Swin-T": "swin_tiny_patch4_window7_224"}
_SIZES = (224, 448, 896)
_BATCH = 16 if ON_GPU else 2


def main(plot: Path = Path("docs/backbones.png")) -> None:
    """Plot the cost of a fine-tuning step at 224, 448 and 896 pixels."""
    costs = {}
    for size in _SIZES:
        for name, architecture in _MODELS.items():
            with own_process() as process:
                costs[name, size] = process.submit(_measure, architecture, size).result()
    rows = [(name, size, f"{seconds:.3f}", f"{memory:,.0f}") for (name, size), (seconds, memory) in costs.items()]
    show_table(["model", "px", "s per image", "peak MB"], rows)
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    for column, (axes, title) in enumerate(
        zip(figure.subplots(1, 2), ("Seconds per image", "Peak memory, MB"), strict=True)
    ):
        for name in _MODELS:
            axes.plot(_SIZES, [costs[name, size][column] for size in _SIZES], marker="o", label=name)
        axes.set(title=title, xlabel=f"image side, px (batch {_BATCH})", xticks=_SIZES, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(plot, dpi=100)


def _measure(architecture: str, size: int) -> tuple[float, float]:
    objective = Classification(
        new_model(ModelSpec(architecture, Preprocessing((size, size)), classes=("a", "b"))), LabelLoss()
    )
    run = training_round(objective, [size], _BATCH, 20 if ON_GPU else 1, compiled=False)
    times = []
    for _ in range(3):
        started = time.perf_counter()
        images = run()
        float(next(objective.parameters()).detach().sum())  # waits for a GPU
        times.append((time.perf_counter() - started) / images)
    return min(times), peak_memory()
