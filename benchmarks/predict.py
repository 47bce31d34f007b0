"""From image files to labels: a folder against `transformers.pipeline`, and one photo against bare timm."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image

import maekit
from benchmarks.race import DEVICE, ON_GPU, Round, command_seconds, lasting_runtime, race
from benchmarks.real_sets import VIT_TINY
from maekit.common.console import show_table
from maekit.data.sources.files import Files, files_source
from maekit.data.sources.listing import Listing
from maekit.data.sources.source import Source
from maekit.inference.onnx_model import OnnxModel
from maekit.inference.predictor import Predictor
from maekit.models.load import load_model

_HAS_BF16 = ON_GPU or torch.cpu._is_avx512_bf16_supported()
_CALLS = 20


def main(photos: Path, model: str = VIT_TINY, images: int = 96, rounds: int = 3, checked_on: str | None = None) -> None:
    """Time each of our paths and the pipeline at several batch sizes, with the models loaded already.

    Args:
        checked_on: The images on which the int8 export is measured. By default, those that are timed.
    """
    files = [str(photos / file) for file in list(Listing(photos).images)[:images]]
    with tempfile.TemporaryDirectory() as scratch:
        fp32 = maekit.export(model=model, format="onnx", out=f"{scratch}/fp32.onnx")
        flags = {"int8": True, "data": checked_on or files, "max_loss": 100}
        int8 = maekit.export(model=model, format="onnx", out=f"{scratch}/int8.onnx", **flags)
        contenders = {
            "predict, int8 ONNX": partial(with_onnx, int8, files),
            "predict, fp32 ONNX": partial(with_onnx, fp32, files),
            "predict": partial(with_torch, model, files),
            "maekit.load": partial(loaded, model, [files]),
        }
        for batch_size in (32, 256) if ON_GPU else (1, 8, 32):
            dtype = torch.bfloat16 if _HAS_BF16 else torch.float32  # elsewhere, bf16 is the slower by far
            contenders[f"pipeline, {dtype}, batch {batch_size}"] = partial(pipeline, model, files, batch_size, dtype)
        race(model, contenders, rounds)


def one_photo(photos: Path, model: str = VIT_TINY, rounds: int = 5) -> None:
    """A call on one photo, and a whole command on one."""
    files = [str(photos / file) for file in list(Listing(photos).images)[:_CALLS]]
    race("a call", {"maekit.load": partial(loaded, model, files), "timm": partial(bare_timm, model, files)}, rounds)
    with tempfile.TemporaryDirectory() as scratch:
        file = maekit.export(model=model, format="onnx", preprocess=True, out=f"{scratch}/model.onnx")
        commands = ("-m", "maekit", "predict", "--model", file, "--data", files[0]), ("-c", "import torch, timm")
        seconds = [[command_seconds(*command) for command in commands] for _ in range(rounds)]
    ours, bare = map(statistics.median, zip(*seconds, strict=True))
    show_table(
        ["seconds", "predict with ONNX", "import torch, timm", "share"],
        [("", f"{ours:.2f}", f"{bare:.2f}", f"{ours / bare:.0%}")],
    )


def with_onnx(file: Path, files: list[str]) -> Round:
    model, source = OnnxModel(str(file), many_images=True), _source(files)
    return lambda: len(list(model.over(source, "predict")))


def with_torch(model: str, files: list[str]) -> Round:
    predictor, source = Predictor(load_model(model), lasting_runtime()), _source(files)
    return lambda: len(list(predictor.predictions(source)))


def loaded(model: str, calls: list) -> Round:
    predictor = maekit.load(model)
    return lambda: sum(len(result) if isinstance(result, list) else 1 for result in map(predictor.predict, calls))


def pipeline(model: str, files: list[str], batch_size: int, dtype: torch.dtype) -> Round:
    import transformers

    classifier = transformers.pipeline("image-classification", model=model, device=DEVICE, dtype=dtype)
    return lambda: len(classifier(files, batch_size=batch_size, top_k=1))


def bare_timm(model: str, files: list[str]) -> Round:
    network = timm.create_model(f"local-dir:{model}" if Path(model).exists() else f"hf-hub:{model}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    network.to(DEVICE).eval()

    @torch.inference_mode()
    def label(file: str) -> int:
        return int(network(transform(Image.open(file).convert("RGB"))[None].to(DEVICE)).softmax(dim=1).argmax())

    return lambda: len(list(map(label, files)))


def _source(files: list[str]) -> Source:
    return files_source("photos", Files(Path(), files, [()] * len(files)))
