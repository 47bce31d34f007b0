"""Measuring an export against what it was made from."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maekit.common.console import show_table
from maekit.common.errors import require
from maekit.data.images.centre import pillow_resize
from maekit.data.sources.source import Source
from maekit.inference.features import label_matrix
from maekit.inference.metrics import accuracy_results, with_interval
from maekit.inference.onnx_model import OnnxModel
from maekit.models.convert.checks import require_same, trial_images
from maekit.models.spec import Model, ModelSpec
from maekit.objectives.masking import gather, patchify
from maekit.objectives.pretrained import masked_objective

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


@torch.no_grad()
def check_transformers(model: Model, folder: Path, class_name: str) -> None:
    copy = _load_quietly(folder, class_name)
    images = trial_images(model.spec, 2)
    if class_name == "ViTMAEForPreTraining":
        ours = masked_objective(model).eval()
        patches = patchify(images, ours.patch)
        noise = torch.rand(patches.shape[:2], generator=torch.Generator().manual_seed(0))
        visible, hidden = noise.argsort(dim=1).tensor_split([ours.visible_count(patches.shape[1])], dim=1)
        outputs = gather(copy(images, noise=noise).logits, hidden), ours.predict(images, patches, visible, hidden)
    elif class_name == "ViTModel":
        outputs = copy(images).last_hidden_state, model.network.forward_features(images)
    else:
        outputs = copy(images).logits if model.spec.classes else copy(images).pooler_output, model.network(images)
    require_same(*outputs, "The transformers model")


def _load_quietly(folder: Path, class_name: str) -> Any:
    import transformers

    showed_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        options = {"add_pooling_layer": False} if class_name == "ViTModel" else {}
        return getattr(transformers, class_name).from_pretrained(folder, **options)
    finally:
        if showed_bars:
            transformers.logging.enable_progress_bar()
