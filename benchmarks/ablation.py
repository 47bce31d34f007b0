"""What each lever adds at equal time, on CIFAR-10's tuning images. Finished runs are reused."""

from pathlib import Path
from typing import Any

import maekit
from benchmarks.cifar import prepare, seconds, steps_in
from maekit.console import show_table
from maekit.engine.run_folder import RunFolder

_SHARED = {"config": "tiny32_fast", "compile": False}
_ADAMW = {"optim": {"name": "adamw", "lr": 1.5e-3}}  # the best rate of the reference's search
_PIXELS = {"decoder": {"hog": 0.0}}
# Each row adds one lever to the row above.
_PRETRAINING = {
    "paper decoder, AdamW": {"decoder": {"kind": "self", "depth": 2}, "predict_ratio": None, **_ADAMW},
    "cross decoder of half the depth": {"predict_ratio": None, **_PIXELS, **_ADAMW},
    "partial prediction": {**_PIXELS, **_ADAMW},
    "Muon": _PIXELS,
    "HOG": {},
    "progressive resolution": {"early_sizes": [20, 24]},
}
_FINETUNING = {
    "AdamW": {"early_sizes": [], **_ADAMW},
    "Muon": {"early_sizes": []},
    "progressive resolution": {},
    "drop path 0.2": {"drop_path": 0.2},
    "skipping dropped paths": {"drop_path": 0.2, "skip_dropped_paths": True},
}


def main(cifar: Path, out: Path = Path("runs/cifar"), pretraining: float = 100, finetuning: float = 30) -> None:
    """Add the levers one at a time.

    Args:
        cifar: A folder with train/ and val/ class folders.
        out: Where the runs go.
        pretraining: Seconds for each pretraining.
        finetuning: Seconds for each fine-tuning.
    """
    prepare(cifar, out)
    labelled, tuning, runs, rows = out / "labelled", out / "tuning", out / "ablation", []

    def train(stage: Any, name: str, steps: int, **settings: Any) -> RunFolder:
        return stage(out=runs / name, steps=steps, **_SHARED, **settings)

    def top1(run: RunFolder) -> str:
        return f"{maekit.evaluate(model=run, data=tuning).top1:.1f}"

    supervised = {"data": labelled, "val_share": 0}
    finetuning_steps = {
        lever: steps_in(finetuning, maekit.classify, runs / f"classify, {lever}", **_SHARED, **supervised, **settings)
        for lever, settings in _FINETUNING.items()
    }
    for lever, settings in _PRETRAINING.items():
        steps = steps_in(pretraining, maekit.mae, runs / lever, data=out / "shards", **_SHARED, **settings)
        encoder = train(maekit.mae, lever, steps, data=out / "shards", **settings)
        steps = finetuning_steps["progressive resolution"]
        run = train(maekit.classify, f"after {lever}", steps, init=encoder, **supervised)
        probe = maekit.probe(model=encoder, data=labelled, val=tuning, pool="mean").linear_top1
        rows.append((f"mae: {lever}", *_cost(encoder), top1(run), f"{probe:.1f}"))
    for lever, settings in _FINETUNING.items():
        name = f"classify, {lever}" if settings else "after HOG"
        run = train(maekit.classify, name, finetuning_steps[lever], init=runs / "HOG", **supervised, **settings)
        rows.append((f"classify: {lever}", *_cost(run), top1(run), "-"))
    show_table(["lever", "steps", "seconds", "fine-tuned top1", "linear probe"], rows)


def _cost(run: RunFolder) -> tuple[int, int]:
    return run.metrics()[-1]["step"], round(seconds(run))
