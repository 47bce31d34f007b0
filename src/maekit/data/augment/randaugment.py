"""RandAugment (Cubuk et al., 2020) on whole batches, with timm's increasing strengths.

The choices are made on the host. Each operation then runs once, on the rows that chose it.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.common.rng import normal, purpose, uniform

_RANDAUGMENT = purpose("randaugment")
_MAGNITUDE_STD = 0.5


def grey(images: Tensor) -> Tensor:
    """Bands that are not red, green and blue stay as they are."""
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _enhance(dull: Tensor, images: Tensor, strength: Tensor) -> Tensor:
    return (dull + (images - dull) * (1 + 0.9 * strength)).clamp_(0, 255)


def auto_contrast(images: Tensor, strength: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, ((images - low) * (255 / (high - low))).clamp_max_(255), images)


def equalize(images: Tensor, strength: Tensor) -> Tensor:
    levels = images.round().long().flatten(2)  # (B, C, pixels)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp_min(1)).clamp_max(255)
    return torch.where(step > 0, table.gather(2, levels), levels).view(images.shape).float()


def invert(images: Tensor, strength: Tensor) -> Tensor:
    return 255 - images


def posterize(images: Tensor, strength: Tensor) -> Tensor:
    step = 2 ** (4 + (4 * strength.abs()).floor())
    return (images / step).floor() * step


def solarize(images: Tensor, strength: Tensor) -> Tensor:
    return torch.where(images < 256 - (256 * strength.abs()).floor(), images, 255 - images)


def solarize_add(images: Tensor, strength: Tensor) -> Tensor:
    return torch.where(images < 128, images + (110 * strength.abs()).floor(), images)


def colour(images: Tensor, strength: Tensor) -> Tensor:
    return _enhance(grey(images), images, strength)


def contrast(images: Tensor, strength: Tensor) -> Tensor:
    return _enhance(grey(images).mean((2, 3), keepdim=True), images, strength)


def brightness(images: Tensor, strength: Tensor) -> Tensor:
    return (images * (1 + 0.9 * strength)).clamp_(0, 255)


def sharpness(images: Tensor, strength: Tensor) -> Tensor:
    smooth = images.clone()  # the border stays as it is
    smooth[..., 1:-1, 1:-1] = (9 * F.avg_pool2d(images, 3, stride=1) + 4 * images[..., 1:-1, 1:-1]) / 13
    return _enhance(smooth, images, strength)


# Each takes (B, C, H, W) floats from 0 to 255 and a signed (B, 1, 1, 1) strength of at most 1.
COLOUR_OPERATIONS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    *(auto_contrast, equalize, invert, posterize, solarize),
    *(solarize_add, colour, contrast, brightness, sharpness),
)
# The others would spoil the ratios between bands, which is what several bands are for.
BAND_OPERATIONS = (contrast, brightness, sharpness)
WARPS = ("rotate", "shear_x", "shear_y", "shift_x", "shift_y")


def warp(images: Tensor, kinds: Tensor, strength: Tensor, fill: Tensor) -> Tensor:
    """All the geometric operations in one resampling. `kinds` index `WARPS`; they and `strength` are on the host."""
    angle, shear_x, shear_y, shift_x, shift_y = (F.one_hot(kinds, len(WARPS)) * strength[:, None]).unbind(1)
    cos, sin, aspect = (angle * math.pi / 6).cos(), (angle * math.pi / 6).sin(), images.shape[2] / images.shape[3]
    rows = [cos, (0.3 * shear_x - sin) * aspect, 0.9 * shift_x, (0.3 * shear_y + sin) / aspect, cos, 0.9 * shift_y]
    matrices = torch.stack(rows, dim=1).view(-1, 2, 3).to(images.device, non_blocking=True)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images - fill, grid, align_corners=False).add_(fill).clamp_(0, 255)


def rand_augment(images: Tensor, seeds: Tensor, operations: int, magnitude: float, fill: Tensor) -> None:
    """In place. Each image draws `operations` operations, and each of those applies with probability one half."""
    for draws in uniform(seeds, 4 * operations, _RANDAUGMENT).split(4, dim=1):
        choices = (draws[:, 0] * (len(COLOUR_OPERATIONS) + len(WARPS))).long().masked_fill(draws[:, 1] < 0.5, -1)
        strength = (magnitude + _MAGNITUDE_STD * normal(draws[:, 2])).clamp(0, 10) / 10
        strength = torch.where(draws[:, 3] < 0.5, strength, -strength)
        groups = choices.clamp_max(len(COLOUR_OPERATIONS))
        for group in set(groups.tolist()) - {-1}:
            chosen = (groups == group).nonzero()[:, 0]
            rows = chosen.to(images.device, non_blocking=True)
            if group == len(COLOUR_OPERATIONS):
                images[rows] = warp(images[rows], choices[chosen] - group, strength[chosen], fill)
            elif images.shape[1] in (1, 3) or COLOUR_OPERATIONS[group] in BAND_OPERATIONS:
                amounts = strength[chosen].to(images.device, non_blocking=True).view(-1, 1, 1, 1)
                images[rows] = COLOUR_OPERATIONS[group](images[rows], amounts)
