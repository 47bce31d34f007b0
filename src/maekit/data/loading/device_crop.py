"""Cropping and resizing many pictures of different sizes in a few operations, as two matrix products."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from maekit.data.loading.views import Crop

_TOGETHER = 128  # crops of about one size, padded to the largest


def crop_into(images: Tensor, pictures: Sequence[Tensor], crops: Sequence[tuple[int, int, Crop]]) -> None:
    """Fill rows of (B, 3, H, W) uint8 images. Each crop comes with its row, and the index of its (3, h, w) picture."""
    starts = np.cumsum([0, *(picture.numel() for picture in pictures)])
    padding = pictures[0].new_zeros(3 * max(picture.shape[2] for picture in pictures))
    channels_last = pictures[0].stride(0) == 1  # decoders differ, and following theirs spares a copy of each picture
    laid_out = [picture.permute(1, 2, 0) if channels_last else picture for picture in pictures]
    pixels = torch.cat([*(picture.flatten() for picture in laid_out), padding])
    shapes = (picture.shape[1:] for picture in pictures)
    strides = [(1, 3 * width, 3) if channels_last else (height * width, width, 1) for height, width in shapes]
    table = np.array(
        [
            (row, starts[index], *strides[index], *crop.box[:2], *crop.box.size(), crop.mirrored)
            for row, index, crop in sorted(crops, key=lambda entry: max(entry[2].box.size()))
        ]
    )
    for first in range(0, len(table), _TOGETHER):
        _crop_together(images, pixels, table[first : first + _TOGETHER])


def _crop_together(images: Tensor, pixels: Tensor, table: np.ndarray) -> None:
    rows, start, channel_stride, line_stride, stride, top, left, height, width, mirrored = table.T[..., None]
    lines = top + np.minimum(np.arange(height.max()), height - 1)  # (N, h)
    first_channel = start + lines * line_stride + left * stride
    line_starts = first_channel[:, None] + (np.arange(3) * channel_stride)[..., None]  # (N, 3, h)
    step = int(stride.max())
    all_lines = pixels.unfold(0, int(width.max()) * step, 1)[:, ::step]  # a view: the line that starts at each byte
    parts = all_lines[_upload(line_starts, images)].float()  # (N, 3, h, w)

    down = _bicubic_weights(height, images.shape[2], np.zeros_like(mirrored), images)  # (N, H, h)
    across = _bicubic_weights(width, images.shape[3], mirrored, images)  # (N, W, w)
    narrowed = (parts.flatten(1, 2) @ across.mT).unflatten(1, (3, -1))  # (N, 3, h, W)
    resized = down[:, None] @ narrowed
    images.index_copy_(0, _upload(rows[:, 0], images), resized.round_().clamp_(0, 255).byte())


def _bicubic_weights(lengths: np.ndarray, size: int, mirrored: np.ndarray, like: Tensor) -> Tensor:
    """(N, size, longest): each input pixel's share in each output pixel, antialiased as Pillow does."""
    scale = lengths / size
    support = np.maximum(scale, 1)
    centres = (np.where(mirrored, np.arange(size)[::-1], np.arange(size)) + 0.5) * scale / support
    places = np.arange(lengths.max())
    positions = np.where(places < lengths, (places + 0.5) / support, np.inf)  # padding is out of every reach
    centres_there, positions_there = (_upload(part.astype(np.float32), like) for part in (centres, positions))
    distance = (centres_there[:, :, None] - positions_there[:, None]).abs_()
    # Keys' cubic with a = -0.5, written by how far a pixel lies inside each of its two pieces.
    outer, inner = (2 - distance).relu_(), (1 - distance).relu_()
    weights = (outer - 1).mul_(outer).mul_(outer).addcmul_(inner.square(), inner - 0.5, value=-4)
    return weights.div_(weights.sum(2, keepdim=True))


def _upload(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(like.device, non_blocking=True)
