"""Training curves and confusion matrices. No user's text is drawn here; names belong in the page, as text."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from maekit.inference.metrics import MEASURES

Records = Sequence[dict[str, Any]]

_MAX_POINTS = 500


def thinned(records: Records) -> list[dict[str, Any]]:
    """Few enough points to draw and to publish, with every validation among them."""
    stride = len(records) // _MAX_POINTS + 1
    return [
        record for n, record in enumerate(records, 1) if n % stride == 0 or "val_loss" in record or n == len(records)
    ]


def curves(records: Records) -> Image.Image:
    from matplotlib.figure import Figure  # slow to import

    logged = dict.fromkeys(name for record in records for name in record)
    panels = {
        "Loss": [name for name in logged if name.endswith("loss")],
        "Validation, %": list(MEASURES),
        "Linear probe, %": ["probe_top1", "probe_at_start"],
        "Learning rate": ["lr"],
        "Images per second": ["images_per_s"],
    }
    lines = {
        title: {name: points for name in names if (points := _points(records, name))} for title, names in panels.items()
    }
    lines = {title: found for title, found in lines.items() if found}
    figure = Figure(figsize=(3.4 * len(lines), 2.7))
    figure.subplots_adjust(left=0.18 / len(lines), right=0.99, bottom=0.17, top=0.89, wspace=0.28)
    for axes, (title, found) in zip(figure.subplots(1, len(lines), squeeze=False)[0], lines.items(), strict=True):
        for name, points in found.items():
            axes.plot(*zip(*points, strict=True), label=name, marker="o" if len(points) < 15 else None, markersize=3)
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if len(found) > 1:
            axes.legend(frameon=False, fontsize=8)
        if "images_per_s" in found:
            axes.set_ylim(bottom=0)
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=110)
    return Image.open(buffer).convert("RGB")


def confusion_picture(matrix: np.ndarray) -> Image.Image:
    """One cell per pair of classes, darker for a larger share of the true class. The root keeps rare errors visible."""
    shares = np.sqrt(matrix / matrix.sum(axis=1, keepdims=True).clip(min=1))[..., None]
    colours = (255 - shares * (255 - np.array([8, 64, 129]))).astype(np.uint8)
    side = len(matrix) * max(1, 800 // len(matrix))
    return Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST)


def _points(records: Records, name: str) -> list[tuple[int, float]]:
    return [(record["step"], record[name]) for record in records if record.get(name) is not None]
