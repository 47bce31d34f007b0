"""Each benchmark runs to its table at a toy size. Nothing here is timed."""

import inspect
import re
import subprocess
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import timm
import torch
import transformers
from jsonargparse import auto_cli
from samples import colour_folders, encoded, new_model, noisy, write_files

import maekit
from benchmarks import (
    accuracy,
    backbones,
    cifar,
    cluster,
    commands,
    data,
    finetune,
    loader,
    peer_search,
    peer_training,
    race,
    real_sets,
    small_cnn,
    step,
    timm_finetune,
)
from benchmarks.__main__ import BENCHMARKS
from maekit.models.folder import save_model
from maekit.objectives.mae import decoders, model
from maekit.training import setup, trainer

TOY_SIZES = [
    (backbones, {"_SIZES": (64,)}),
    (cifar, {"_TRIAL_STEPS": 2, "_SUBSETS": dict.fromkeys(cifar._SUBSETS, slice(1))}),
    (commands, {"_INPUTS": {"small": (18, 3, "png", (20, 16), 1)}}),
    (data, {"_SHARD_COUNTS": (3,), "_BATCHES": 2}),
    (finetune, {"_ROUNDS": ((2, 1), (2, 1))}),
    (loader, {"_BATCH": 6, "_BATCHES_PER_ROUND": 1}),
    (peer_search, {"_WARM_UP_STEPS": 1, "_TIMED_STEPS": 1}),
    (peer_training, {"PRETRAINING_BATCH": 4, "FINETUNING_BATCH": 4}),
    (real_sets, {"PEER_STEPS": (1,)}),
    (small_cnn, {"_STRENGTHS": (1.0,), "_RATES": (0.006,)}),
    (step, {"_SHAPES": {case: (size, (2, 1)) for case, (size, *_) in step._SHAPES.items()}}),
]
SMALL_PEERS = {
    transformers.ViTMAEConfig: {"hidden_size": 48, "num_hidden_layers": 1, "decoder_num_hidden_layers": 1},
    transformers.SwinConfig: {"embed_dim": 12, "depths": [1] * 4},
}


def narrowed(create_model):
    def create(name, **args):
        if name.startswith("vit_") and "depth" not in args:
            args |= {"embed_dim": 32, "depth": 1, "num_heads": 2}
        if name.startswith("swin_") and "depths" not in args:
            args |= {"embed_dim": 24, "depths": [1] * 4}
        return create_model(name, **args)

    return create


def run_here(command, **_):
    """A whole command without the start-up of a new process."""
    if "maekit" in command:
        name, *flags = command[command.index("maekit") + 1 :]
        return name == "--help" or getattr(maekit, name).main(flags)
    if "benchmarks.timm_finetune" in command:
        return auto_cli(timm_finetune.finetune, command[3:], as_positional=False)
    return subprocess.run(command, check=True)


@pytest.fixture
def toy_arguments(tmp_path, monkeypatch):
    for module, sizes in TOY_SIZES:
        for name, value in sizes.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(race, "ProcessPoolExecutor", lambda *_: InThisThread())
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)
    monkeypatch.setattr(timm, "create_model", narrowed(timm.create_model))
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", timm.layers.config._USE_FUSED_ATTN)  # peers change it
    monkeypatch.setattr("maekit.training.run.render", lambda *_: "")
    for module in (race, cluster):
        monkeypatch.setattr(module, "subprocess", SimpleNamespace(run=run_here))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # many CPUs emulate bf16, very slowly
    monkeypatch.setattr(race.os, "sync", lambda: None)
    monkeypatch.setattr(trainer, "make_schedule", lambda method: replace(setup.make_schedule(method), steps=2))
    for train in (peer_training.pretraining, peer_training.finetuning):  # the last argument is the number of steps
        monkeypatch.setattr(peer_training, train.__name__, lambda *args, train=train: train(*args[:-1], 1))
    train_cnn = small_cnn.train
    monkeypatch.setattr(small_cnn, "train", lambda data, size, _, *args: train_cnn(data, size, 0.003, *args))
    one_block = {"depth": 1, "width": 32, "heads": 2}
    monkeypatch.setattr(
        model,
        "SelfAttentionDecoder",
        lambda config, *args: decoders.SelfAttentionDecoder(replace(config, **one_block), *args),
    )
    for config, shape in SMALL_PEERS.items():
        monkeypatch.setattr(config, "__init__", partialmethod(config.__init__, **shape))

    classes = {str(n): (25 * n, 99, 99) for n in range(10)}
    for split in ("train", "val"):
        colour_folders(tmp_path / "cifar" / split, 2, classes)
    photos = {f"{n % 2}/{n}.jpg": encoded(noisy((99, 99, 99), n, (90, 60))) for n in range(6)}
    for name, architecture in (("_RESNET", "test_resnet"), ("_VIT", "test_vit")):
        save_model(new_model(architecture, (32, 32), classes=("a", "b")), tmp_path / name)
        monkeypatch.setattr(accuracy, name, str(tmp_path / name))
    for shift, folder in enumerate(["labelled_0", "labelled_more", "tuning", "test", "all_labels"]):
        for n in range(22):
            image = encoded(noisy((99 + 50 * (n % 2), 99, 99), [shift, n]))
            write_files(tmp_path / "sets/clothing", {f"{folder}/{n % 2}/{n}.jpg": image, f"photos/{n}.jpg": image})
    (tmp_path / "tiffs").mkdir()
    tifffile.imwrite(tmp_path / "tiffs/a.tif", np.arange(3328, dtype="uint16").reshape(16, 16, 13))
    yield {
        "tiffs": tmp_path / "tiffs",
        "cifar": tmp_path / "cifar",
        "thumbnails": tmp_path / "cifar/train",
        "photos": write_files(tmp_path / "photos", photos),
        "shards": tmp_path / "photos",
        "model": str(tmp_path / "_RESNET"),
        "out": tmp_path / "out",
        "plot": tmp_path / "plot.png",
        "sets": tmp_path / "sets",
        "names": ("clothing",),
        "labels": 8,
        "tuned_only": True,
        "inputs": ("small",),
        "recipes": ("tiny32_fast",),
        "minutes": 4,
        **dict.fromkeys(["rounds", "seeds", "draws"], 1),
        **dict.fromkeys(["batch", "steps", "times", "files", "classes"], 2),
        **dict.fromkeys(["rows", "images"], 4),
    }
    race._until_exit.close()


class InThisThread(Executor):
    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_runs(name, toy_arguments, capsys):
    taken = inspect.signature(BENCHMARKS[name]).parameters
    toy_arguments |= {"sizes": (32,), "teacher": toy_arguments["model"]} if "teacher" in taken else {}
    toy_arguments |= {"size": 32, "backbones": ("vit",), "minutes": 0.01} if "sets" in taken else {}
    toy_arguments |= {"minutes": 0.05} if name == "taught" else {}
    BENCHMARKS[name](**{argument: value for argument, value in toy_arguments.items() if argument in taken})
    last_row = capsys.readouterr().out.splitlines()[-1]
    assert re.search(r" \d[\d,.]*[x%]?\s", last_row + " ") and "nan" not in last_row
