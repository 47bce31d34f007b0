"""The four real data sets, and the tuned timm fine-tune that is the peer on them.

Each set has `photos/`, the draws `labelled_0/` to `labelled_2/`, `all_labels/`, `tuning/` and `test/`. Whatever is
already in the results folder is reused, so a long benchmark can be stopped and started again.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import maekit
from benchmarks import timm_finetune
from benchmarks.race import command_seconds

SETS = ("clothing", "solar", "scenes", "signs")
VIT_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
PEER_RATES, PEER_STEPS = (1e-4, 3e-4), (50, 150)


@dataclass(frozen=True)
class Peer:
    """timm's fine-tune, with the rate and length that do best on a set's `tuning/` for its first draw."""

    data: Path
    weights: str
    size: int
    results: Path

    def settings(self) -> tuple[float, int]:
        grid = [(lr, steps) for steps in PEER_STEPS for lr in PEER_RATES]
        return max(grid, key=lambda settings: self._top1(0, *settings, "tuning"))

    def test_top1(self, draw: int) -> float:
        return self._top1(draw, *self.settings(), "test")

    def seconds(self, scratch: Path) -> float:
        lr, steps = self.settings()
        flags = {"weights": self.weights, "size": self.size, "data": self.data / "labelled_0", "lr": lr, "steps": steps}
        return command_seconds("-m", "benchmarks.timm_finetune", *as_flags(flags | {"out": scratch / "peer.pt"}))

    def _top1(self, draw: int, lr: float, steps: int, split: str) -> float:
        name = f"{Path(self.weights).name}-{self.size}-{self.data.name}-{draw}-{lr:g}-{steps}.pt"
        trained = self.results / "timm" / name
        if not trained.exists():
            timm_finetune.finetune(self.weights, self.size, self.data / f"labelled_{draw}", lr, steps, trained)
        return timm_finetune.top1(self.weights, self.size, trained, self.data / split)


def as_flags(settings: dict) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def stated(model: Path) -> dict[str, float]:
    return json.loads((model / "config.json").read_text())["maekit"]["lineage"][-1]["results"]


def tested(model: Path, data: Path) -> dict[str, float]:
    stored = model.parent / "test.json"
    if not stored.exists():
        stored.write_text(json.dumps(maekit.evaluate(model=model, data=data / "test").to_json()))
    return json.loads(stored.read_text())
