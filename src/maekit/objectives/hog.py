"""Histograms of oriented gradients (Dalal and Triggs, 2005) as a target, after MaskFeat (Wei et al., 2022).

They describe shape and leave out the exact pixels, which a small decoder would spend most of its effort on.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.data.images.geometry import Size
from maekit.objectives.masking import patchify

_ORIENTATIONS = 8
_SMALLEST_WINDOW = 6  # pixels; a smaller cell has too few gradients, and takes in the cells around it
_FLAT = 0.05  # a histogram weaker than this is not stretched, so noise in a flat area stays small


def hog_width(patch: Size, channels: int = 3, cells: Size | None = None) -> int:
    return math.prod(cells or _cells(patch)) * channels * (_ORIENTATIONS + 1)


def hog_features(images: Tensor, patch: Size, cells: Size | None = None) -> Tensor:
    """(B, patches, `hog_width`): each cell's histograms of every channel, and its mean."""
    cells = cells or _cells(patch)
    cell = (patch[0] // cells[0], patch[1] // cells[1])
    histograms = _histograms(images, cell)
    if min(cell) < _SMALLEST_WINDOW:
        histograms = F.avg_pool2d(histograms, 3, stride=1, padding=1, count_include_pad=False)
    lengths = histograms.square().sum(dim=1, keepdim=True).sqrt().clamp_min(_FLAT)
    centred = 2 * (histograms * (histograms.shape[1] ** 0.5 / lengths) - 0.8)  # to about zero mean and unit variance
    return patchify(torch.cat([centred, F.avg_pool2d(images, cell)], dim=1), cells)


def _cells(patch: Size) -> Size:
    """How many cells one of a ViT's patches has each way."""
    rows, columns = (2 if side % 2 == 0 and side >= 2 * _SMALLEST_WINDOW else 1 for side in patch)
    return rows, columns


def _histograms(images: Tensor, cell: Size) -> Tensor:
    """(B, channels * orientations, rows, columns), channels last. A gradient is shared between its two nearest bins."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    across, down = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    strength = torch.hypot(across, down).flatten(1) / math.prod(cell)
    angle = (torch.atan2(down, across).flatten(1) + math.pi) * (_ORIENTATIONS / math.pi)
    below, upper = angle.long(), strength * angle.frac()

    colour, y, x = (torch.arange(side, device=images.device) for side in images.shape[1:])
    rows, columns = len(y) // cell[0], len(x) // cell[1]
    cell_numbers = y[:, None] // cell[0] * columns + x // cell[1]
    first_bins = (cell_numbers * len(colour) + colour[:, None, None]).ravel() * _ORIENTATIONS
    sums = images.new_zeros(len(images), rows * columns * len(colour) * _ORIENTATIONS)
    for bins, shares in ((below, strength - upper), (below + 1, upper)):
        sums.scatter_add_(1, first_bins + (bins & (_ORIENTATIONS - 1)), shares)  # opposite directions share a bin
    return sums.view(len(images), rows, columns, -1).permute(0, 3, 1, 2)
