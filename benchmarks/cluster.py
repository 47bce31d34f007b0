"""What checkpoints and several processes cost."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from accelerate import Accelerator

from benchmarks.race import ON_GPU, lasting_runtime
from benchmarks.step import Step, new_model
from maekit.common.console import show_table
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.spec import ModelSpec
from maekit.objectives.mae.decoders import DecoderConfig
from maekit.objectives.mae.model import MaskedAutoencoder
from maekit.training.checkpoints import Checkpoints
from maekit.training.run_folder import RunFolder


def checkpoint(rounds: int = 4, threads: int | None = None) -> None:
    """Time how long a checkpoint of MAE ViT-B holds training up, against Accelerate's save_state."""
    objective = MaskedAutoencoder(
        new_model(ModelSpec("vit_base_patch16_224", Preprocessing((224, 224)))), DecoderConfig()
    )
    train_step = Step(objective, lasting_runtime(workers=0, threads=threads), compiled=False)
    batch, state, accelerator = objective.example_batch(8), train_step.state, Accelerator(cpu=not ON_GPU)
    accelerator.prepare(objective, *state.optimiser.algorithms)

    def train() -> None:
        for _ in range(3):
            float(train_step(batch))

    def seconds(*actions: Callable[[], object]) -> float:
        started = time.perf_counter()
        for action in actions:
            action()
        return time.perf_counter() - started

    train()
    pause, slowdown, theirs = [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        checkpoints = Checkpoints(Path(scratch), keep=1)
        for step in range(rounds + 1):
            undisturbed = seconds(train)
            pause.append(seconds(lambda step=step: checkpoints.save(step, state.state_dict())))
            slowdown.append(seconds(train) - undisturbed)
            checkpoints.wait()
            theirs.append(seconds(lambda: accelerator.save_state(f"{scratch}/peer")))
            os.sync()
    medians = [statistics.median(times[1:]) for times in (pause, slowdown, theirs)]
    rows = [
        ("maekit, the pause", medians[0]),
        ("maekit, and the next three steps' delay", sum(medians[:2])),
        ("save_state", medians[2]),
    ]
    show_table(
        ["checkpoint", "seconds", "of save_state"], [(name, f"{s:.2f}", f"{s / medians[2]:.0%}") for name, s in rows]
    )


def processes(thumbnails: Path, batch: int = 2048, steps: int = 8, rounds: int = 2) -> None:
    """Time `mae/tiny32` on two CPU processes of one thread, and on one, with the same global batch."""
    speeds: dict[tuple[int, int], list[float]] = {(2, batch): [], (1, batch): []}
    for _ in range(rounds):
        for (count, batch_size), found in speeds.items():
            with tempfile.TemporaryDirectory() as out:
                launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
                flags = f"--config tiny32 --steps {steps} --batch_size {batch_size} --device_batch_size 256"
                flags += " --threads 1 --log_every 1 --compile false"
                command = [*launcher, "-m", "maekit", "mae", *flags.split(), "--data", str(thumbnails), "--out", out]
                subprocess.run(command, check=True, capture_output=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
                found += [record["images_per_s"] for record in RunFolder(Path(out)).metrics()[1:]]
    medians = {setup: statistics.median(found) for setup, found in speeds.items()}
    rows = [(*setup, f"{speed:,.0f}", f"{medians[2, batch] / speed:.2f}x") for setup, speed in medians.items()]
    show_table(["processes", "global batch", "images/s", "first / this"], rows)
