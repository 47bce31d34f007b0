"""Small images, tars and runs that the tests share."""

import csv
import io
import json
import tarfile
from collections import Counter

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import maekit
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.loader import TrainLoader
from maekit.data.loading.sampler import Sampler
from maekit.data.loading.views import CropConfig
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.sources import Sources
from maekit.models.spec import Model, ModelSpec, build
from maekit.training.microbatches import split_batch

VIT = {
    "backbone": "vit_tiny_patch16_224",
    "backbone_args": {"embed_dim": 32, "depth": 2, "num_heads": 2},
    "patch_size": 4,
}
SWIN = {
    "backbone": "swin_tiny_patch4_window7_224",
    "backbone_args": {"embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2]},
    "patch_size": 2,
    "window_size": 4,
}
COLOURS = {"blue": (40, 40, 220), "green": (40, 220, 40), "red": (220, 40, 40)}


def new_model(architecture, size, *args, drop_path_rate=None, **fields):
    spec = ModelSpec(architecture, Preprocessing(size), *args, **fields)
    return Model(spec, build(spec, drop_path_rate=drop_path_rate))


def noisy(colour, seed, size=(24, 20)):
    noise = np.random.default_rng(seed).integers(-35, 35, (size[1], size[0], 3))
    return Image.fromarray((np.array(colour) + noise).clip(0, 255).astype(np.uint8))


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def jpeg(seed=0):
    return encoded(noisy((128, 128, 128), seed))


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def colour_folders(root, each=16, classes=COLOURS):
    files = {
        f"{name}/{number:02}.jpg": encoded(noisy(colour, [number, *colour]))
        for name, colour in classes.items()
        for number in range(each)
    }
    return write_files(root, files)


def write_tar(path, members, mode="w", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def settings(stage, data, out, **changes):
    """A run of a few steps on a very small model."""
    chosen = {
        "config": "digits",
        "data": data,
        "out": out,
        "steps": 6,
        "batch_size": 8,
        "log_every": 1,
        "precision": "fp32",
        "threads": 1,
        "compile": False,
    }
    if "init" not in changes and "backbone" not in changes:
        chosen |= SWIN if stage == "simmim" else VIT
    if stage == "mae":
        changes["decoder"] = {"kind": "self", "width": 16, "depth": 2, "heads": 2} | changes.get("decoder", {})
    return {name: value for name, value in (chosen | changes).items() if value is not None}


def train(stage, data, out, **changes):
    return getattr(maekit, stage)(**settings(stage, data, out, **changes))


def weights(run):
    return load_file(run / "model" / "model.safetensors")


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def listing(source, **options):
    """Path to labels and bytes, for all of a source."""
    whole = Sources(SourceOptions(**options)).open(str(source))
    if whole.label_problem:
        raise maekit.MaekitError(whole.label_problem)
    opened = [shard.open() for shard in whole.shards]
    return {path: (each.labels[i], each.read(i)) for each in opened for i, path in enumerate(each.paths)}


def understood(source, **options):
    """Each split's images per class. Unlabelled ones count under None."""
    found = {}
    for split, open_split in Sources(SourceOptions(**options)).splits(str(source)).items():
        if problem := open_split().label_problem:
            raise maekit.MaekitError(problem)
        found[split] = dict(Counter("+".join(labels) or None for labels in open_split().labels()))
    return found


def tree(root, *names):
    """A different small JPEG under each name."""
    return write_files(root, {name: jpeg(seed) for seed, name in enumerate(names)})


def labels_of(source, **options):
    return {path: labels for path, (labels, _) in listing(source, **options).items()}


def global_batches(source, batch_size, steps, ranks=1, workers=0, limit=1000, seed=0, **options):
    """The paths and pixels of each step, put together from what each rank loads."""
    shares = []
    for rank in range(ranks):
        sampler = Sampler(
            Sources(SourceOptions(**options)).open(str(source)), batch_size, seed, lanes=options.get("open_shards")
        )
        parts = split_batch(batch_size, rank, ranks, limit)
        loaded = list(
            TrainLoader([sampler], Preprocessing((8, 8)), CropConfig(), 0, seed).load(range(steps), parts, workers)
        )
        shares.append([loaded[step * len(parts) : (step + 1) * len(parts)] for step in range(steps)])
    whole = [[part for share in step for part in share] for step in zip(*shares, strict=True)]
    return [
        ([p for part in parts for p in part.paths], torch.cat([part.images for part in parts]).tolist())
        for parts in whole
    ]


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def timm_outputs(run, files, forward=lambda model, images: model(images)):
    model = timm.create_model(f"local-dir:{run.model}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        return forward(model, torch.stack([transform(Image.open(file)) for file in files]))


def last_stage(run):
    return json.loads((run.model / "config.json").read_text())["maekit"]["lineage"][-1]
