"""CIFAR-10 with few labels: all 50,000 training images as shards, and the subsets that the benchmarks use."""

import os
from pathlib import Path
from typing import Any

import maekit
from maekit.training.run_folder import RunFolder

# Of each class's training images. `held_out` chooses checkpoints, and `tuning` chooses settings.
_SUBSETS = {
    "few": slice(30),
    "labelled": slice(500),
    "unlabelled": slice(500, None),
    "held_out": slice(-300, None),
    "tuning": slice(-1000, None),
}
_TRIAL_STEPS = 30


def prepare(cifar: Path, out: Path) -> None:
    """Fill `out` with `shards`, a folder of links for each subset, and a link to `val`."""
    maekit.shard(data=cifar / "train", out=out / "shards")
    if not (out / "val").exists():
        os.symlink((cifar / "val").absolute(), out / "val")
    for subset, chosen in _SUBSETS.items():
        for folder in (cifar / "train").iterdir():
            if not (copy := out / subset / folder.name).exists():
                copy.mkdir(parents=True)
                for file in sorted(folder.iterdir())[chosen]:
                    os.symlink(file.absolute(), copy / file.name)


def seconds(run: RunFolder) -> float:
    return run.metrics()[-1]["seconds"]


def steps_in(budget: float, stage: Any, out: Path, **settings: Any) -> int:
    """How many steps fit in a time, from a short trial whose first step is left out."""
    first, *_, last = stage(out=f"{out}_trial", **settings | {"steps": _TRIAL_STEPS, "log_every": 1}).metrics()
    return round(budget * (_TRIAL_STEPS - 1) / (last["seconds"] - first["seconds"]))
