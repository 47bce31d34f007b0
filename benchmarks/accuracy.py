"""Distillation, backbones and few labels on CIFAR-10. Finished runs are reused, so it can be stopped and started."""

import tempfile
from pathlib import Path
from typing import Any, Literal

import maekit
from benchmarks.cifar import prepare, seconds, steps_in
from maekit.common.console import show_table
from maekit.training.run_folder import RunFolder

Subset = Literal["distill", "cache", "backbones", "few"]
_RESNET, _VIT = "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"


class Task:
    def __init__(self, cifar: Path, out: Path) -> None:
        self.cifar, self.out, self.rows = cifar, out, []
        prepare(cifar, out)

    def train(self, name: str, stage: Any = maekit.classify, **settings: Any) -> RunFolder:
        shared = {
            "config": "tiny32_plain" if stage is maekit.classify else "tiny32",
            "data": self.out / "labelled",
            "val": self.out / "held_out",
            "validate_every": 1000,
        }
        run = stage(out=self.out / name, **shared | settings)
        top1 = maekit.evaluate(model=run, data=self.cifar / "val").top1
        self.rows.append((name, run.metrics()[-1]["step"], f"{seconds(run):.0f}", f"{top1:.2f}"))
        return run

    def pretrain(self, stage: Any, **settings: Any) -> RunFolder:
        run = stage(config="tiny32", data=self.out / "shards", out=self.out / stage.name, **settings)
        self.rows.append((stage.name, run.metrics()[-1]["step"], f"{seconds(run):.0f}", "-"))
        return run

    def steps_in(self, budget: float, name: str, **settings: Any) -> int:
        labelled = {"config": "tiny32_plain", "data": self.out / "labelled", "val_share": 0}
        return steps_in(budget, maekit.classify, self.out / name, **labelled, **settings)


def main(
    cifar: Path,
    out: Path = Path("runs/cifar"),
    parts: tuple[Subset, ...] = ("distill", "cache", "backbones", "few"),
) -> None:
    """Train the tiny32 recipes and their baselines, and score each on val/.

    Args:
        cifar: A folder with train/ and val/ class folders.
        out: Where the runs go.
        parts: Which comparisons to make.
    """
    task = Task(cifar, out)
    for part in parts:
        {"distill": _distill, "cache": _cache, "backbones": _backbones, "few": _few}[part](task)
    show_table(["run", "steps", "seconds", "top1"], dict.fromkeys(task.rows))


def _live_and_cached(task: Task, name: str, losses: tuple[str, ...], **settings: Any) -> RunFolder:
    teacher = task.train("teacher", init=_RESNET, image_size=96, epochs=6, batch_size=64, optim={"lr": 1e-3})
    settings |= {"teacher": teacher, "unlabeled": task.out / "unlabelled", "validate_every": None, "compile": False}
    settings = {"patch_size": 8, "distill_token": True, "epochs": 5, "optim": {"warmup_epochs": 0.5}} | settings
    live = task.train(f"{name}_soft", maekit.distill, loss="soft", **settings)
    with tempfile.TemporaryDirectory() as folder:  # empty, so the first cached run pays for filling it
        for loss in losses:
            task.train(
                f"{name}_{loss}_cached", maekit.distill, loss=loss, cache={"views": 1, "folder": folder}, **settings
            )
    return live


def _distill(task: Task) -> None:
    steps = _live_and_cached(task, "student", ("soft", "hard")).metrics()[-1]["step"]
    task.train("student_alone", patch_size=8, pool="token", steps=steps, validate_every=None, compile=False)


def _cache(task: Task) -> None:
    """A student whose training step costs under a third of the teacher's forward pass."""
    shape = {"embed_dim": 96, "depth": 3, "num_heads": 3}
    for epochs in (3, 4):
        _live_and_cached(task, f"small_student_{epochs}", ("soft",), epochs=epochs, backbone_args=shape)


def _backbones(task: Task) -> None:
    budget, swin = seconds(task.train("vit_scratch")), maekit.simmim.configure({"config": "tiny32"})
    shape = {name: getattr(swin, name) for name in ("backbone", "backbone_args", "patch_size", "window_size")}
    on_pixels = {"epochs": 12, "crop": {"min_scale": 0.6}, "decoder": {"depth": 2, "hog": 0.0}}  # as long as SimMIM
    encoder = task.pretrain(maekit.mae, **on_pixels, optim={"lr": 3e-3, "weight_decay": 0.05, "warmup_epochs": 1})
    task.train("vit_after_mae", init=encoder)
    steps = task.steps_in(budget, "swin", **shape)
    task.train("swin_scratch", steps=steps, **shape)
    task.train("swin_after_simmim", steps=steps, init=task.pretrain(maekit.simmim, hog=0.0, batch_size=128))
    cnn = {"backbone": "resnet10t", "backbone_args": {"channels": [32, 64, 128, 256]}, "image_size": 64}
    task.train("cnn_scratch", steps=task.steps_in(budget, "cnn", **cnn), **cnn)


def _few(task: Task) -> None:
    task.train("resnet_300_labels", config="few_images", data=task.out / "few", init=_RESNET, image_size=128)
    task.train("vit_300_labels", config="few_images", data=task.out / "few", init=_VIT, image_size=80)
