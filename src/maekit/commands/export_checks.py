"""Measuring an ONNX file against the plain fp32 file that it was made from."""

import time
from pathlib import Path

import numpy as np

from maekit.common.console import show_table
from maekit.common.errors import require
from maekit.data.images.centre import pillow_resize
from maekit.data.sources.source import Source
from maekit.inference.features import label_matrix
from maekit.inference.metrics import accuracy_results, with_interval
from maekit.inference.onnx_model import OnnxModel
from maekit.models.spec import ModelSpec

_ROUNDING = 0.1


def points_lost(fp32: Path, int8: Path, source: Source, spec: ModelSpec) -> float:
    """Prints the comparison.

    Without labels, the fp32 scores are taken as the truth. An encoder loses what its cosine similarity falls below 100.
    """
    runs = [_run(file, source) for file in (fp32, int8)]
    (positions, exact, _), (_, rounded, _) = runs
    rows, top1 = np.arange(len(exact)), ["-", "-"]
    if spec.classes:
        answers = exact.argmax(axis=1), rounded.argmax(axis=1)
        agreement = 100 * np.mean(answers[0] == answers[1])
        is_labelled = source.label_counts.labelled == source.count
        truth = label_matrix(source, spec)[positions].toarray() if is_labelled else exact
        accuracies = [100 * float(truth[rows, ids].mean()) for ids in answers]
        top1 = [with_interval(accuracy_results(each, len(rows))) for each in accuracies] if is_labelled else top1
        lost = accuracies[0] - accuracies[1]
    else:
        agreement = 100 * np.mean(
            (exact * rounded).sum(axis=1) / np.prod(np.linalg.norm([exact, rounded], axis=2), axis=0)
        )
        lost = 100 - agreement
    columns = ("fp32", "int8"), top1, (100, agreement), (fp32, int8), runs
    show_table(
        [f"{len(rows):,} images", "top1", "agreement", "MB", "images/s"],
        [
            (name, accuracy, f"{agreed:.1f}", f"{file.stat().st_size / 1e6:.1f}", f"{speed:,.1f}")
            for name, accuracy, agreed, file, (_, _, speed) in zip(*columns, strict=True)
        ],
    )
    return float(lost)


def _run(file: Path, source: Source) -> tuple[list[int], np.ndarray, float]:
    """Positions, outputs, and images a second with their decoding."""
    model = OnnxModel(str(file), many_images=True)
    started = time.perf_counter()
    positions, _, outputs = zip(*model.over(source, file.stem), strict=True)
    return list(positions), np.stack(outputs), len(positions) / (time.perf_counter() - started)


def require_same_preprocessing(plain: OnnxModel, complete: OnnxModel) -> None:
    """On a smooth picture of another shape. Only the rounding of resized pixels may differ."""
    preprocessing = plain.preprocessing
    low, high = np.array(preprocessing.value_range or [(0, 255)] * 3).T
    height, width = preprocessing.size
    coarse = np.random.default_rng(0).uniform(0, 255, (5, 7, len(low))).astype(np.float32)
    values = low + pillow_resize(coarse, (2 * height + 3, 3 * width + 1), "bicubic") / 255 * (high - low)
    image = values.astype(np.float32 if preprocessing.value_range else np.uint8)
    expected, found = (next(model.outputs([image], "scores")) for model in (plain, complete))
    gap = np.abs(expected - found).max() / max(1, np.abs(expected).max())
    require(gap < _ROUNDING, f"The file's preprocessing moves the outputs by {gap:.2f}. Nothing was written.")
