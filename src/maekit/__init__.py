"""From unlabelled images to a published classifier.

Each command is a function of the same name, with the command's flags as keywords:

    encoder = maekit.mae(data="photos", out="runs/mae")
    classifier = maekit.classify(init=encoder, data="labelled", out="runs/classify", optim={"lr": 1e-3})
    print(maekit.evaluate(model=classifier, data="test").top1)
    print(maekit.load(classifier).predict("photo.jpg").label)
"""

import gc
import os
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from maekit.common import clock as clock  # it starts as it is imported
from maekit.common.errors import MaekitError as MaekitError

if TYPE_CHECKING:
    from maekit.commands.auto.command import auto as auto
    from maekit.commands.demo import demo as demo
    from maekit.commands.embed import embed as embed
    from maekit.commands.evaluate import evaluate as evaluate
    from maekit.commands.export import export as export
    from maekit.commands.predict import predict as predict
    from maekit.commands.probe import probe as probe
    from maekit.commands.publish import publish as publish
    from maekit.commands.reconstruct import reconstruct as reconstruct
    from maekit.commands.shard import shard as shard
    from maekit.commands.suggest import suggest as suggest
    from maekit.finetune.classify import classify as classify
    from maekit.finetune.distill import distill as distill
    from maekit.inference.loaded import load as load
    from maekit.pretrain.mae import mae as mae
    from maekit.pretrain.simmim import simmim as simmim

# OpenMP reads this as torch loads. Its default wait makes training many times slower when another program wants a core.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

# Each command's module and summary. A module is imported when first used, as torch takes seconds.
COMMANDS = {
    "auto": ("commands.auto.command", "make the best small classifier that fits in some minutes"),
    "shard": ("commands.shard", "pack images into WebDataset shards"),
    "mae": ("pretrain.mae", "pretrain a ViT as a masked autoencoder"),
    "simmim": ("pretrain.simmim", "pretrain a Swin with SimMIM"),
    "classify": ("finetune.classify", "fine-tune a classifier, or train one from scratch"),
    "distill": ("finetune.distill", "train a small student from a teacher"),
    "probe": ("commands.probe", "fit a linear classifier to frozen features"),
    "suggest": ("commands.suggest", "choose images to label, and find doubtful labels and duplicates"),
    "evaluate": ("commands.evaluate", "measure a classifier on labelled images"),
    "predict": ("commands.predict", "write each image's class and score to a CSV file"),
    "embed": ("commands.embed", "write each image's features to a Parquet file"),
    "reconstruct": ("commands.reconstruct", "draw images as they are, masked and rebuilt"),
    "export": ("commands.export", "convert a model for ONNX or transformers"),
    "publish": ("commands.publish", "upload a model to the Hugging Face Hub"),
    "demo": ("commands.demo", "run the whole pipeline on embedded digits"),
}


def __getattr__(name: str) -> Any:
    if name != "load" and name not in COMMANDS:
        raise AttributeError(f"module 'maekit' has no attribute {name!r}")
    collecting = gc.isenabled()
    gc.disable()  # importing torch makes many objects and little garbage
    try:
        with warnings.catch_warnings():  # libraries add filters as they are imported
            return getattr(
                import_module("maekit.inference.loaded" if name == "load" else f"maekit.{COMMANDS[name][0]}"), name
            )
    finally:
        if collecting:
            gc.enable()


def __dir__() -> list[str]:
    return ["MaekitError", "load", *COMMANDS]
