"""A model's logits for some labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Scores:
    logits: Tensor  # (images, classes)
    targets: Tensor  # (images, classes), true for an image's labels
    positions: Tensor  # in the source, on the host

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.logits[rows], self.targets[rows], self.positions[rows])

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.logits.to(device), self.targets.to(device), self.positions)

    def scaled(self, scale: float) -> Self:
        return type(self)(self.logits * scale, self.targets, self.positions)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, name) for part in parts]) for name in ("logits", "targets", "positions")))


def probabilities(logits: Tensor, multi_label: bool) -> Tensor:
    return logits.sigmoid() if multi_label else logits.softmax(dim=1)


def as_logits(scores: Tensor, multi_label: bool) -> Tensor:
    """Logits whose `probabilities` are these scores."""
    return scores.logit(eps=1e-7) if multi_label else scores.clamp_min(1e-30).log()


def losses(logits: Tensor, targets: Tensor, multi_label: bool) -> Tensor:
    """The cross-entropy of each image. With several labels per image, its mean over the classes."""
    if multi_label:
        return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").mean(dim=1)
    return F.cross_entropy(logits, targets.float(), reduction="none")
