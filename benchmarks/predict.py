"""From image files to labels, against `transformers.pipeline`. Both have the model loaded already."""

from functools import partial
from pathlib import Path

import torch

from benchmarks.race import DEVICE, ON_GPU, Round, lasting_runtime, race
from maekit.data.sources.files import Files, files_source
from maekit.data.sources.listing import Listing
from maekit.inference.predictor import Predictor
from maekit.models.load import load_model


def main(photos: Path, model: str = "google/vit-base-patch16-224", images: int = 32, rounds: int = 3) -> None:
    """Time `predict` against the image-classification pipeline at several batch sizes."""
    files = list(Listing(photos).images)[:images]
    contenders = {"maekit": partial(ours, model, photos, files)}
    for batch_size in (32, 256) if ON_GPU else (1, 8, 32):
        contenders[f"pipeline, batch {batch_size}"] = partial(peer, model, photos, files, batch_size, torch.float32)
    contenders["pipeline, batch 8, cast to bf16"] = partial(peer, model, photos, files, 8, torch.bfloat16)
    race(model, contenders, rounds)


def ours(model: str, folder: Path, files: list[str]) -> Round:
    predictor = Predictor(load_model(model), lasting_runtime())
    source = files_source("photos", Files(folder, files, [()] * len(files)))
    return lambda: len(list(predictor.predictions(source)))


def peer(model: str, folder: Path, files: list[str], batch_size: int, dtype: torch.dtype) -> Round:
    from transformers import pipeline

    classifier = pipeline("image-classification", model=model, device=DEVICE, dtype=dtype)
    return lambda: len(classifier([str(folder / file) for file in files], batch_size=batch_size, top_k=1))
