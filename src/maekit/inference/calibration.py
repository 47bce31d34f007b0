"""Temperature scaling (Guo et al., 2017), so that of the images scored 0.8, about 80% are right. No label changes."""

import math
from typing import Any

import torch

from maekit.inference.scores import Scores, losses, probabilities
from maekit.models.spec import heads

_FEWEST_IMAGES = 30
_LARGEST_SCALE = 100.0
_SEARCH_STEPS = 14


def can_calibrate(scores: Scores, scored_on: str) -> bool:
    """Whether there is enough held-out evidence."""
    return scored_on not in ("training", "unsure") and len(scores) >= _FEWEST_IMAGES


def fit_scale(scores: Scores, multi_label: bool) -> float:
    """The factor for the logits that gives held-out images the lowest loss.

    The targets allow for one error more than was seen (Platt, 1999), or a run without any would claim certainty.
    """
    logits, targets = scores.logits.float(), scores.targets.float()
    doubt = 1 / (len(scores) + 2)
    targets = targets.lerp(1 - targets if multi_label else _likeliest_errors(scores), doubt)
    low, high = -math.log(_LARGEST_SCALE), math.log(_LARGEST_SCALE)
    for _ in range(_SEARCH_STEPS):  # the loss is convex in the scale, so bisect its slope
        middle = (low + high) / 2
        scaled = logits * math.exp(middle)
        slope = ((probabilities(scaled, multi_label) - targets) * logits).sum()
        low, high = (low, middle) if slope > 0 else (middle, high)
    return math.exp((low + high) / 2)


def calibrated_loss(scores: Scores, multi_label: bool) -> float:
    return float(losses(scores.logits * fit_scale(scores, multi_label), scores.targets, multi_label).mean())


@torch.no_grad()
def scale_head(network: Any, scale: float) -> None:
    for head in heads(network):
        for parameter in head.parameters():
            parameter.mul_(scale)


def _likeliest_errors(scores: Scores) -> torch.Tensor:
    runners_up = scores.logits.masked_fill(scores.targets > 0.5, -math.inf).argmax(dim=1, keepdim=True)
    return torch.zeros_like(scores.logits, dtype=torch.float32).scatter(1, runners_up, 1.0)
