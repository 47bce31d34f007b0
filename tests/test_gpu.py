import os

import numpy as np
import pytest
import torch
from PIL import Image
from processes import on_ranks
from samples import COLOURS, encoded, train, weights, write_files

import maekit
from maekit.common.rng import uniform
from maekit.training.trainer import Trainer

HEAVY = {"augment": {"operations": 2, "mixup": 0.8, "cutmix": 1.0, "erase": 0.25}, "ema": 0.9}
STAGES = ["mae", "simmim", "classify", "distill"]


def needs_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")(test))


def landscapes(root, upside_down=False):
    """Smooth JPEGs whose class colours the top half alone, and fades towards the right."""
    y, x = np.mgrid[:48, :48, :1][:2] / 48
    files = {}
    for name, colour in COLOURS.items():
        for number in range(16):
            pixels = np.array(colour) * (y < 0.5) * (1 - x * number / 24) + 30 * y
            files[f"{name}/{number}.jpg"] = encoded(
                Image.fromarray(pixels[:: -1 if upside_down else 1].astype("uint8"))
            )
    return write_files(root, files)


def train_on_cpu(*args, **changes):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    return train(*args, **changes)


class Reference:
    """What a stage learns on a CPU in fp32. With LARS, small errors in the gradients stay small in the weights."""

    def __init__(self, stage, folder, trained):
        self.stage, self.folder, self.images = stage, folder, landscapes(folder / "images")
        self.settings = {"optim": {"name": "lars", "lr": 0.01}, "steps": 12}
        self.settings |= {"val_share": 0} if stage in ("classify", "distill") else {}
        self.settings |= {"teacher": trained("vit"), "loss": "soft"} if stage == "distill" else {}
        self.start = self._weights("start", train_on_cpu, self.images, optim={"lr": 0.0})
        self.learned = self._weights("cpu", train_on_cpu, self.images) - self.start

    def error(self, images=None, ranks=1, **changes):
        """How far a run's change of weights is from the reference's, as a share of that."""
        learned = self._weights(
            f"run{len(list(self.folder.iterdir()))}", train, images or self.images, ranks, **changes
        )
        return float((learned - self.start - self.learned).norm() / self.learned.norm())

    def _weights(self, name, function, images, ranks=1, **changes):
        run, *_ = on_ranks(ranks, function, self.stage, images, self.folder / name, **self.settings | changes)
        return torch.cat([tensor.flatten() for tensor in weights(run.path).values()])


TOLERANCE = 0.05


@pytest.mark.parametrize("stage", STAGES)
def test_the_comparison_passes_low_precision_and_catches_faults(stage, trained, tmp_path):
    reference = Reference(stage, tmp_path, trained)
    assert reference.error(precision="bf16") < TOLERANCE
    assert reference.error(optim={"lr": 0.0}) > TOLERANCE
    assert reference.error(landscapes(tmp_path / "flipped", upside_down=True)) > TOLERANCE


@needs_gpu
@pytest.mark.parametrize("stage", STAGES)
def test_a_gpu_learns_what_a_cpu_does(stage, trained, tmp_path):
    reference = Reference(stage, tmp_path, trained)
    assert reference.error() < TOLERANCE / 10
    assert reference.error(precision="auto") < TOLERANCE
    assert reference.error(precision="auto", compile=True) < TOLERANCE
    assert reference.error(precision="fp16") < 10 * TOLERANCE  # it skips steps until it has found its loss scale


@needs_gpu
@pytest.mark.parametrize("speed_up", ["nvjpeg", "copy_stream", "graphs"])
@pytest.mark.parametrize("stage", ["mae", "classify"])
def test_gpu_speed_ups_leave_the_learning_as_it_is(stage, speed_up, trained, tmp_path):
    assert Reference(stage, tmp_path, trained).error(compile=speed_up == "graphs", gpu={speed_up: True}) < TOLERANCE


@needs_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_learn_what_a_cpu_does(trained, tmp_path):
    assert Reference("mae", tmp_path, trained).error(ranks=2) < TOLERANCE / 10


@needs_gpu
def test_random_draws_are_those_of_the_cpu():
    seeds = torch.randint(2**62, (64,))
    assert torch.equal(uniform(seeds.cuda(), 196, 7).cpu(), uniform(seeds, 196, 7))


@needs_gpu
@pytest.mark.parametrize(("stage", "changes"), [("mae", {}), ("simmim", {}), ("classify", HEAVY)])
def test_a_step_never_waits_for_the_gpu(stage, changes, colours, tmp_path, monkeypatch):
    train_step, watched = Trainer.train_step, []

    def strictly(self, batches):
        watched.append(1 < self.state.step < 5)  # the first steps warm up, and the last one logs
        torch.cuda.set_sync_debug_mode("error" if watched[-1] else "default")
        try:
            train_step(self, batches)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "train_step", strictly)
    train(stage, colours, tmp_path, precision="auto", log_every=9, validate_every=9, **changes)
    assert sum(watched) == 3


@needs_gpu
def test_inference(trained, colours):
    assert maekit.evaluate(model=trained("vit"), data=colours).top1 == 100
    assert maekit.probe(model=trained("vit"), data=colours).linear_top1 == 100
