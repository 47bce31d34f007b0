"""The peer without outside weights: a small CNN in a plain loop, with all its images decoded in memory.

It follows the published description of Jordan's airbench: a fixed whitening layer, three pairs of convolutions, and
Muon. Its time leaves out start-up.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from benchmarks.timm_finetune import BF16, DEVICE
from maekit.runtime.host import keeping_freed_memory
from maekit.training.optim.algorithms import Muon

_BATCH = 128
_WIDTHS = (64, 128, 128)
_STRENGTHS, _RATES = (1.0, 0.5), (0.006, 0.012)
_SUPERVISED_SHARE = 0.35  # of the time, with self-training
_ROUNDS, _KEPT = 2, 0.75  # of self-training; each keeps the surest of each class's guesses
_MOST_UNLABELLED = 20_000


class Folders(NamedTuple):
    labelled: Path
    unlabelled: Path
    tuning: Path
    test: Path


@dataclass(frozen=True)
class Tuned:
    """Short trials on the tuning images choose one setting at a time. Finished runs are reused."""

    folders: Folders
    results: Path
    sizes: tuple[int, ...]
    trial_minutes: float

    def test_top1(self, minutes: float, self_trained: bool) -> float:
        grid = {"size": self.sizes, "strength": _STRENGTHS, "lr": _RATES}
        best = {setting: values[0] for setting, values in grid.items()}
        for setting, values in grid.items():
            tried = [best | {setting: value} for value in values]
            best = max(
                tried, key=lambda settings: self._top1(self.folders.tuning, self.trial_minutes, False, **settings)
            )
        return self._top1(self.folders.test, minutes, self_trained, **best)

    def _top1(self, scored: Path, minutes: float, self_trained: bool, size: int, strength: float, lr: float) -> float:
        trained = self.results / f"{minutes:.3g}-{size}-{strength:g}-{lr:g}-{self_trained}.pt"
        if not trained.exists():
            unlabeled = self.folders.unlabelled if self_trained else None
            train(self.folders.labelled, size, minutes, trained, lr, strength, unlabeled)
        return top1(trained, size, scored)


def train(
    data: Path,
    size: int,
    minutes: float,
    out: Path,
    lr: float = 0.006,
    strength: float = 1.0,
    unlabeled: Path | None = None,
) -> None:
    """Train for that long, decoding included. `strength` scales the augmentation."""
    started, seconds = time.monotonic(), 60 * minutes
    torch.manual_seed(0)
    images, labels = _labelled(data, size)
    network = _network(images, int(labels.max()) + 1)
    with keeping_freed_memory():
        _fit(network, images, labels, lr, strength, started + seconds * (_SUPERVISED_SHARE if unlabeled else 1))
        if unlabeled:
            files = sorted(file for file in unlabeled.rglob("*") if file.is_file())
            pool = _decoded(files[:: -(-len(files) // _MOST_UNLABELLED)], size)
            for left in range(_ROUNDS, 0, -1):
                scores, guesses = _logits(network, pool).softmax(dim=1).max(dim=1)
                bars = torch.stack([scores[guesses == c].quantile(1 - _KEPT) for c in guesses.unique()])
                sure = scores >= bars[guesses.unique(return_inverse=True)[1]]
                copies = max(1, int(sure.sum()) // (3 * len(images)))  # a quarter of the batch has true labels
                both = torch.cat([pool[sure], *[images] * copies]), torch.cat([guesses[sure], *[labels] * copies])
                _fit(network, *both, lr, strength, time.monotonic() + (started + seconds - time.monotonic()) / left)
    out.parent.mkdir(parents=True, exist_ok=True)
    torch.save(network.state_dict(), out)


def top1(trained: Path, size: int, data: Path) -> float:
    images, labels = _labelled(data, size)
    network = _network(images, int(labels.max()) + 1)
    network.load_state_dict(torch.load(trained))
    return 100 * float((_logits(network, images).argmax(dim=1) == labels).float().mean())


def _network(images: Tensor, classes: int) -> nn.Module:
    """Larger images are whitened in larger patches, so the maps are always of about 32 pixels."""
    stride = max(1, images.shape[-1] // 32)
    patches = F.unfold(_normalised(images[:500]), stride + 1, stride=stride).mT.flatten(0, 1)
    variances, axes = torch.linalg.eigh(patches.T.cov())
    filters = (axes / (variances + 5e-4).sqrt()).T[-12:].reshape(12, 3, stride + 1, stride + 1)
    whitening = nn.Conv2d(3, 24, stride + 1, stride).to(DEVICE)
    whitening.weight = nn.Parameter(torch.cat([filters, -filters]), requires_grad=False)
    layers = [whitening.requires_grad_(False), nn.GELU()]
    for before, width in zip((24, *_WIDTHS), _WIDTHS, strict=False):
        layers += [
            nn.Conv2d(before, width, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(width),
            nn.GELU(),
        ]
        layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.GELU()]
    head = [nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(_WIDTHS[-1], classes)]
    return nn.Sequential(*layers, *head).to(DEVICE, memory_format=torch.channels_last)


def _fit(network: nn.Module, images: Tensor, labels: Tensor, lr: float, strength: float, until: float) -> None:
    """The rate falls linearly with the time that is left."""
    trained = [parameter for parameter in network.train().parameters() if parameter.requires_grad]
    muon = Muon([{"params": [p for p in trained if p.ndim == 4], "weight_decay": 0.2}], _dtype(), 0.8)
    muon.found_inf = torch.zeros((), device=DEVICE)
    adamw = torch.optim.AdamW([p for p in trained if p.ndim < 4], weight_decay=0, fused=True)
    length = until - time.monotonic()
    while (left := until - time.monotonic()) > 0:
        rows = torch.randperm(len(images))[:_BATCH]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=BF16):
            loss = F.cross_entropy(network(_augmented(images[rows], strength)), labels[rows], label_smoothing=0.2)
        loss.backward()
        for optimiser in (muon, adamw):
            optimiser.param_groups[0]["lr"] = lr * min(left / length, 0.2 + 20 * (1 - left / length))
            optimiser.step()
            optimiser.zero_grad()


def _augmented(images: Tensor, strength: float) -> Tensor:
    """Flips, shifts, zooms, brightness, contrast and cutout."""
    count, side = len(images), images.shape[-1]
    flip, zoom, x, y, light, contrast, top, left = torch.rand(8, count, device=DEVICE) * 2 - 1
    scale, zero = 1 - 0.15 * strength * zoom.abs(), torch.zeros_like(x)
    rows = [scale * flip.sign(), zero, 0.2 * strength * x, zero, scale, 0.2 * strength * y]
    grid = F.affine_grid(torch.stack(rows, dim=1).view(-1, 2, 3), list(images.shape), align_corners=False)
    views = F.grid_sample(_normalised(images), grid, padding_mode="reflection", align_corners=False)
    views = views * (1 + 0.25 * strength * contrast.view(-1, 1, 1, 1)) + 0.4 * strength * light.view(-1, 1, 1, 1)
    places = torch.linspace(-1, 1, side, device=DEVICE)
    in_rows, in_columns = ((places - centre[:, None]).abs() < 0.3 * strength for centre in (top, left))
    views = views.masked_fill(in_rows[:, None, :, None] & in_columns[:, None, None, :], 0)
    return views.contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def _logits(network: nn.Module, images: Tensor) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=BF16):
        return torch.cat([network.eval()(_normalised(part)) for part in images.split(_BATCH)]).float()


def _labelled(data: Path, size: int) -> tuple[Tensor, Tensor]:
    files = sorted(data.glob("*/*"))
    classes = sorted({file.parent.name for file in files})
    return _decoded(files, size), torch.tensor([classes.index(file.parent.name) for file in files], device=DEVICE)


def _decoded(files: list[Path], size: int) -> Tensor:
    pictures = []
    for file in files:
        with Image.open(file) as picture:
            picture.draft("RGB", (size, size))
            pictures.append(np.asarray(ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (size, size))))
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).to(DEVICE)


def _normalised(images: Tensor) -> Tensor:
    return (images - 120.0) / 64


def _dtype() -> torch.dtype:
    return torch.bfloat16 if BF16 else torch.float32
