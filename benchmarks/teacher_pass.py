"""What the teacher's one pass costs, and what each way of shortening it would lose."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import maekit
from benchmarks.race import Round, lasting_runtime, race
from benchmarks.real_sets import DINOV2, SETS, VIT_TINY, show_with_means
from maekit.inference.predictor import Predictor
from maekit.models.adapt import with_preprocessing
from maekit.models.load import load_model
from maekit.training.compilation import compile_blocks

_SURE = 0.9  # a calibrated score, above which the student counts as knowing an image
_BATCHES = 3


def speed(teacher: str = DINOV2, sizes: tuple[int, ...] = (224, 168, 112), rounds: int = 3) -> None:
    """The network alone, at each size; and at the first, in fp32 and compiled."""
    contenders = {f"{size} px": partial(_passes, teacher, size) for size in sizes}
    contenders["fp32"] = partial(_passes, teacher, sizes[0], precision="fp32")
    contenders["compiled"] = partial(_passes, teacher, sizes[0], compiled=True)
    race(teacher, contenders, rounds)


def _passes(teacher: str, size: int, compiled: bool = False, **settings: str) -> Round:
    runtime = lasting_runtime(**settings)
    model = load_model(teacher)
    predictor = Predictor(with_preprocessing(model, replace(model.spec.preprocessing, size=(size, size))), runtime)
    if compiled:
        compile_blocks(predictor.network, runtime)
    images = torch.randn(predictor.batch_size, *predictor.model.spec.input_shape, device=runtime.device)
    return lambda: sum(len(predictor.pooled(images)) for _ in range(_BATCHES))


def accuracy(
    sets: Path,
    out: Path,
    model: str = VIT_TINY,
    teacher: str = DINOV2,
    sizes: tuple[int, ...] = (224, 168, 112),
    names: tuple[str, ...] = SETS,
) -> None:
    """Top-1 on `tuning/` of the teacher at each size, and if at the first it skipped what the student is sure of."""
    rows = []
    for name in names:
        data, folder = sets / name, out / "teacher_pass" / name
        fit = partial(maekit.classify, data=data / "labelled_0")
        student = fit(init=model, image_size=sizes[0], out=folder / "student")
        probes = [fit(init=teacher, image_size=size, freeze_backbone=True, out=folder / str(size)) for size in sizes]
        knows, scores = _answers(student.model, data / "tuning")
        taught = [_answers(probe.model, data / "tuning")[0] for probe in probes]
        skipped = scores > _SURE
        shares = [*taught, np.where(skipped, knows, taught[0]), skipped]
        rows.append((name, *(100 * each.mean() for each in shares)))
    show_with_means(["top-1, %", *(f"{size} px" for size in sizes), "with skipping", "skipped, %"], rows)


def _answers(model: Path, data: Path) -> tuple[np.ndarray, np.ndarray]:
    """Whether each is right, and its score."""
    files = sorted(data.glob("*/*"))
    predictions = maekit.load(model).predict(files)
    right = [each.label == file.parent.name for each, file in zip(predictions, files, strict=True)]
    return np.array(right), np.array([each.score for each in predictions])
