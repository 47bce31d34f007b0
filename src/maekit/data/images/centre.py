"""The view that a model gets outside training. Nothing here needs torch, so that an ONNX file starts quickly."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from maekit.data.images.decode import Picture
from maekit.data.images.geometry import Size
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.images.scaled import ScaledPicture

AnyPicture = Picture | ScaledPicture
Resize = Callable[[np.ndarray, Size, str], Any]  # (H, W, channels) pixels, the new size, and the interpolation
_OVERSAMPLING = 3  # decode well above the target, so that scores agree with a full-size decode
_LONGEST_ASPECT = 16


def open_picture(data: bytes, preprocessing: Preprocessing, reused: bool = False) -> AnyPicture:
    return ScaledPicture(data, preprocessing.value_range) if preprocessing.value_range else Picture(data, reused)


def covered_size(preprocessing: Preprocessing) -> Size:
    """What an image is resized to cover, before its centre is cut out."""
    height, width = (max(side, math.floor(side / preprocessing.crop_pct)) for side in preprocessing.size)
    return height, width


def enough_pixels(picture: AnyPicture, preprocessing: Preprocessing) -> np.ndarray:
    """The whole picture, though a large JPEG is not decoded at full size."""
    height, width = covered_size(preprocessing)
    return picture.pixels(min(picture.height / height, picture.width / width) / _OVERSAMPLING)


def pillow_resize(pixels: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    method = Image.Resampling.BILINEAR if interpolation == "bilinear" else Image.Resampling.BICUBIC
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], method))
    bands = [Image.fromarray(band).resize(size[::-1], method) for band in pixels.transpose(2, 0, 1)]
    return np.stack([np.asarray(band) for band in bands], axis=2).clip(0, 255)


def centre_view(picture: AnyPicture, preprocessing: Preprocessing, resize: Resize = pillow_resize) -> Any:
    """timm's evaluation transform: resize to cover size / crop_pct, or squash to it, then cut out the centre."""
    height, width = covered_size(preprocessing)
    spare = min(picture.height / height, picture.width / width)
    pixels = enough_pixels(picture, preprocessing)
    if not preprocessing.squash:
        whole = int if height == width else round  # as timm's square and rectangular transforms do
        covering = [whole(side / spare + 1e-9) for side in (picture.height, picture.width)]
        # Of a sliver, enlarge only the middle.
        height, width = min(covering[0], height * _LONGEST_ASPECT), min(covering[1], width * _LONGEST_ASPECT)
        kept = (math.ceil(pixels.shape[0] * height / covering[0]), math.ceil(pixels.shape[1] * width / covering[1]))
        pixels = pixels[_centre(pixels.shape, kept)]
    return resize(pixels, (height, width), preprocessing.interpolation)[_centre((height, width), preprocessing.size)]


def _centre(shape: Sequence[int], size: Size) -> tuple[slice, slice]:
    top, left = round((shape[0] - size[0]) / 2), round((shape[1] - size[1]) / 2)
    return slice(top, top + size[0]), slice(left, left + size[1])
