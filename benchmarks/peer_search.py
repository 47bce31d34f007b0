"""The search that gives the peer its best result in a fixed time. Finished runs are reused.

Its steps are timed first, which fixes how many fit in the time. So start-up, compilation and decoding cost it nothing.
"""

import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import torch

from benchmarks import peer_training as peer
from benchmarks.race import ON_GPU
from maekit.common.console import say

_WARM_UP_STEPS, _TIMED_STEPS = 8, 32
_TRIAL_SHARE = 1 / 16


@dataclass(frozen=True)
class Attempt:
    pretraining_seconds: float
    finetuning_seconds: float
    pretraining_lr: float = 1.5e-3
    finetuning_lr: float = 1.5e-3
    layer_decay: float = 0.85
    augmentation: str = "crops"

    @property
    def seconds(self) -> float:
        return self.pretraining_seconds + self.finetuning_seconds

    def split(self, seconds: float, pretraining_share: float) -> "Attempt":
        pretraining = round(seconds * pretraining_share)
        return replace(self, pretraining_seconds=pretraining, finetuning_seconds=round(seconds) - pretraining)


class PeerSearch:
    def __init__(self, cifar: Path, out: Path) -> None:
        self.images, self.out, self.folder = cifar / "train", out, out / "reference"
        self.tried: dict[Attempt, float] = {}  # top-1 on the tuning images
        self.folder.mkdir(exist_ok=True)
        if not (file := self.folder / "steps_per_second.json").exists():
            paces = {"pretraining": _pace(peer.pretraining(out / "labelled", 1e-4, 1000)[1])}
            for name in peer.AUGMENTATIONS:
                paces[name] = _pace(peer.finetuning(out / "labelled", None, 1e-4, 0.85, name, 1000)[1])
            file.write_text(json.dumps(paces))
        self.paces = json.loads(file.read_text())

    def search(self, seconds: float) -> Attempt:
        """One setting at a time. Augmentation pays only in long runs, so the two finalists try one each."""
        trial = Attempt(0, 0).split(seconds * _TRIAL_SHARE, 0.75)
        trial = self._best(*(replace(trial, pretraining_lr=lr) for lr in (5e-4, 1.5e-3, 4e-3)))
        trial = self._best(*(trial.split(trial.seconds, share) for share in (0.5, 0.75, 0.9)))
        whole = trial.split(seconds, round(trial.pretraining_seconds / trial.seconds, 2))
        short = replace(whole, finetuning_seconds=round(whole.finetuning_seconds * _TRIAL_SHARE))
        short = self._best(*(replace(short, finetuning_lr=lr) for lr in (5e-4, 1.5e-3, 4e-3)))
        decays = self._ranked(*(replace(short, layer_decay=decay) for decay in (0.7, 0.85, 1.0)))
        finalists = (
            replace(attempt, finetuning_seconds=whole.finetuning_seconds, augmentation=name)
            for attempt, name in zip(decays[:2], ("heavy", "randaugment"), strict=True)
        )
        return self._best(*finalists, decays[0])

    def encoder(self, attempt: Attempt) -> Path:
        folder = self.folder / f"encoder_{attempt.pretraining_seconds}_{attempt.pretraining_lr}"
        if not folder.exists():
            steps = round(attempt.pretraining_seconds * self.paces["pretraining"])
            model, training = peer.pretraining(self.images, attempt.pretraining_lr, steps)
            list(training)
            model.save_pretrained(folder)
        return folder

    def top1(self, attempt: Attempt, subset: str) -> float:
        weights = self.folder / f"classifier_{'_'.join(map(str, astuple(attempt)))}.pt"
        if not weights.exists():
            steps = round(attempt.finetuning_seconds * self.paces[attempt.augmentation])
            settings = attempt.finetuning_lr, attempt.layer_decay, attempt.augmentation, steps
            model, training = peer.finetuning(self.out / "labelled", self.encoder(attempt), *settings)
            list(training)
            torch.save(model.state_dict(), weights)
        if not (score := weights.with_suffix(f".{subset}.json")).exists():
            model = peer.classifier()
            model.load_state_dict(torch.load(weights))
            score.write_text(json.dumps(peer.top1(model, self.out / subset)))
        return json.loads(score.read_text())

    def _best(self, *attempts: Attempt) -> Attempt:
        return self._ranked(*attempts)[0]

    def _ranked(self, *attempts: Attempt) -> list[Attempt]:
        for attempt in attempts:
            self.tried[attempt] = self.top1(attempt, "tuning")
            say(f"{attempt}: {self.tried[attempt]:.2f}")
        return sorted(attempts, key=self.tried.__getitem__, reverse=True)


def _pace(steps: Iterator[None]) -> float:
    list(itertools.islice(steps, _WARM_UP_STEPS))
    started = time.perf_counter()
    list(itertools.islice(steps, _TIMED_STEPS))
    if ON_GPU:
        torch.cuda.synchronize()
    return _TIMED_STEPS / (time.perf_counter() - started)
