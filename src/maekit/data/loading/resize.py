"""Antialiased resizing, by the quickest of torch's kernels."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.data.images.geometry import Size

_SMALL_SIDE = 128  # up to here, two matrix products are about twice as quick as torch's resize


def resize(pixels: np.ndarray, size: Size, interpolation: str = "bicubic") -> Tensor:
    """Antialiased. uint8 pixels stay channels-last, for which torch has a vectorised kernel."""
    mode = "bilinear" if interpolation == "bilinear" else "bicubic"
    if pixels.dtype != np.uint8:
        return _resize_floats(pixels, size, mode)
    # A copy settles the strides of one-pixel sides, which may be negative and still count as contiguous.
    image = torch.from_numpy(pixels.copy() if 1 in pixels.shape else np.ascontiguousarray(pixels))
    if image.shape[:2] == size:
        return image
    return F.interpolate(image[None].permute(0, 3, 1, 2), size, mode=mode, antialias=True)[0].permute(1, 2, 0)


def _resize_floats(pixels: np.ndarray, size: Size, mode: str) -> Tensor:
    planes = torch.from_numpy(pixels).permute(2, 0, 1)
    _, height, width = planes.shape
    if max(height, width) <= _SMALL_SIDE:
        planes = _weights(height, size[0], mode).T @ (planes @ _weights(width, size[1], mode))
    else:
        planes = F.interpolate(planes[None], size, mode=mode, antialias=True)[0]
    return planes.clamp_(0, 255).permute(1, 2, 0)


@lru_cache(maxsize=4 * _SMALL_SIDE)
def _weights(before: int, after: int, mode: str) -> Tensor:
    """(before, after): what each pixel of a line gives to each of the resized line."""
    return F.interpolate(torch.eye(before)[None, None], (before, after), mode=mode, antialias=True)[0, 0]
