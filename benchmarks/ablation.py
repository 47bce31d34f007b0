"""What each technique adds at equal time, on CIFAR-10's tuning images. Finished runs are reused."""

from pathlib import Path

import maekit
from benchmarks.cifar import prepare, seconds, steps_in
from maekit.common.console import show_table
from maekit.training.run_folder import RunFolder

_SMALL_FIRST = {"early_sizes": [20, 20, 20, 20]}
_MUON = {"optim": {"lr": 3e-3, "head_scale": 3}}
_ADAMW = {"name": "adamw", "lr": 1.5e-3}  # the best rate in the peer's search
_PIXELS = {"decoder": {"hog": 0.0}}
# Each row adds one technique to the row above.
_PRETRAINING = {
    "paper decoder, AdamW": {
        "decoder": {"kind": "self", "depth": 2, "hog": 0.0},
        "predict_ratio": None,
        "optim": _ADAMW,
    },
    "cross decoder of half the depth": {"predict_ratio": None, "optim": _ADAMW, **_PIXELS},
    "partial prediction": {"optim": _ADAMW, **_PIXELS},
    "Muon": _PIXELS,
    "HOG": {},
    "local start": {"local_start": True},
    "progressive resolution": {"local_start": True, "early_sizes": [20, 24]},
}
_FINETUNING = {
    "AdamW": {"optim": _MUON["optim"] | _ADAMW},
    "Muon": _MUON,
    "progressive resolution": _MUON | _SMALL_FIRST,
    "drop path 0.2": _MUON | _SMALL_FIRST | {"drop_path": 0.2},
    "skipping dropped paths": _MUON | _SMALL_FIRST | {"drop_path": 0.2, "skip_dropped_paths": True},
}


def main(cifar: Path, out: Path = Path("runs/cifar"), pretraining: float = 70, finetuning: float = 20) -> None:
    """Add the techniques one at a time.

    Args:
        cifar: A folder with train/ and val/ class folders.
        out: Where the runs go.
        pretraining: Seconds for each pretraining.
        finetuning: Seconds for each fine-tuning.
    """
    prepare(cifar, out)
    labelled, tuning, runs, rows = out / "labelled", out / "tuning", out / "ablation", []
    mae = {"config": "tiny32_fast", "data": out / "shards", "local_start": False, "mask_ratio": 0.75}
    classify = {
        "config": "tiny32_plain",
        "data": labelled,
        "val_share": 0,
        "crop": {"min_scale": 0.8},
        "compile": False,
    }
    steps = {
        technique: steps_in(finetuning, maekit.classify, runs / f"classify, {technique}", **classify, **settings)
        for technique, settings in _FINETUNING.items()
    }

    def finetuned(encoder: str, technique: str) -> tuple[RunFolder, str]:
        settings = {"init": runs / encoder, "steps": steps[technique], **classify, **_FINETUNING[technique]}
        run = maekit.classify(out=runs / f"{encoder}, then {technique}", **settings)
        return run, f"{maekit.evaluate(model=run, data=tuning).top1:.1f}"

    for technique, settings in _PRETRAINING.items():
        length = steps_in(pretraining, maekit.mae, runs / technique, **mae | settings)
        encoder = maekit.mae(out=runs / technique, steps=length, **mae | settings)
        probe = maekit.probe(model=encoder, data=labelled, val=tuning, pool="mean").linear_top1
        rows.append(
            (f"mae: {technique}", *_cost(encoder), finetuned(technique, "progressive resolution")[1], f"{probe:.1f}")
        )
    for technique in _FINETUNING:
        run, top1 = finetuned("HOG", technique)
        rows.append((f"classify: {technique}", *_cost(run), top1, "-"))
    show_table(["technique", "steps", "seconds", "fine-tuned top1", "linear probe"], rows)


def _cost(run: RunFolder) -> tuple[int, int]:
    return run.metrics()[-1]["step"], round(seconds(run))
