"""From a picture to the pixels that a model sees: a random crop in training, the centre otherwise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.common.errors import require
from maekit.data.images.decode import Picture
from maekit.data.images.geometry import Box, Size
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.scaled import ScaledPicture, resize_floats

AnyPicture = Picture | ScaledPicture
_CROP_TRIES = 10
CROP_DRAWS = 3 + 2 * _CROP_TRIES
_EVALUATION_OVERSAMPLING = 3  # decode well above the target, so that scores agree with a full-size decode
_LONGEST_ASPECT = 16


@dataclass(frozen=True)
class CropConfig:
    """The random crop of training images."""

    min_scale: float = 0.2
    """The smallest crop, as a share of the image's area."""
    max_aspect: float = 4 / 3
    """How far a crop's shape may differ from the model's input."""
    flip: bool = True
    """Mirror half of the images. Turn it off for text, digits and anything else with a handedness."""
    turn: bool = False
    """Also turn images by quarters, for those that have no up. With `flip`, this includes flips from top to bottom."""

    def __post_init__(self) -> None:
        require(0 < self.min_scale <= 1, "--crop.min_scale must be above 0 and at most 1.")
        require(self.max_aspect >= 1, "--crop.max_aspect must be at least 1.")


def open_picture(data: bytes, preprocessing: Preprocessing, reused: bool = False) -> AnyPicture:
    return ScaledPicture(data, preprocessing.value_range) if preprocessing.value_range else Picture(data, reused)


@dataclass(frozen=True)
class Crop:
    box: Box
    mirrored: bool
    turns: int = 0  # quarters

    def view(self, picture: AnyPicture, size: Size) -> Tensor:
        """(H, W, channels), from 0 to 255."""
        height, width = self.box.size()
        size = size[::-1] if self.turns % 2 else size
        view = resize(picture.part(self.box, min(height / size[0], width / size[1])), size)
        view = view.flip(1) if self.mirrored else view
        return view.rot90(self.turns) if self.turns else view


def random_crop(
    picture: AnyPicture, size: Size, config: CropConfig, draws: Sequence[float], squash: bool = False
) -> Crop:
    """Chosen by `CROP_DRAWS` uniform numbers. A crop has about the input's shape, or with `squash` the picture's."""
    turns = (
        int(8 * draws[2]) % 4 if config.turn else 0
    )  # the draw's first bit decides the mirror, and the next two this
    aspect = size[0] / size[1] if turns % 2 else size[1] / size[0]
    height, width = _crop_shape(picture, picture.width / picture.height if squash else aspect, config, draws[3:])
    top = int(draws[0] * (picture.height - height + 1))
    left = int(draws[1] * (picture.width - width + 1))
    return Crop(Box(top, left, top + height, left + width), config.flip and draws[2] < 0.5, turns)


def _crop_shape(picture: AnyPicture, aspect: float, config: CropConfig, draws: Sequence[float]) -> Size:
    for area_draw, aspect_draw in zip(draws[::2], draws[1::2], strict=True):
        area = picture.height * picture.width * (config.min_scale + area_draw * (1 - config.min_scale))
        stretch = math.sqrt(aspect * config.max_aspect ** (2 * aspect_draw - 1))
        height, width = round(math.sqrt(area) / stretch), round(math.sqrt(area) * stretch)
        if 0 < height <= picture.height and 0 < width <= picture.width:
            return height, width
    # The largest crop of an allowed shape.
    height = min(picture.height, max(1, round(picture.width / aspect * config.max_aspect)))
    return height, min(picture.width, max(1, round(picture.height * aspect * config.max_aspect)))


def centre_view(picture: AnyPicture, preprocessing: Preprocessing) -> Tensor:
    """timm's evaluation transform: resize to cover size / crop_pct, or squash to it, then cut out the centre."""
    height, width = (max(side, math.floor(side / preprocessing.crop_pct)) for side in preprocessing.size)
    spare = min(picture.height / height, picture.width / width)
    pixels = picture.pixels(spare / _EVALUATION_OVERSAMPLING)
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


def resize(pixels: np.ndarray, size: Size, interpolation: str = "bicubic") -> Tensor:
    """Antialiased. uint8 pixels stay channels-last, for which torch has a vectorised kernel."""
    mode = "bilinear" if interpolation == "bilinear" else "bicubic"
    if pixels.dtype != np.uint8:
        return resize_floats(pixels, size, mode)
    # A copy settles the strides of one-pixel sides, which may be negative and still count as contiguous.
    image = torch.from_numpy(pixels.copy() if 1 in pixels.shape else np.ascontiguousarray(pixels))
    if image.shape[:2] == size:
        return image
    return F.interpolate(image[None].permute(0, 3, 1, 2), size, mode=mode, antialias=True)[0].permute(1, 2, 0)
