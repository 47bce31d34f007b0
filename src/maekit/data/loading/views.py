"""The random crop that a model sees in training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from maekit.common.errors import require
from maekit.data.images.centre import AnyPicture
from maekit.data.images.geometry import Box, Size
from maekit.data.loading.resize import resize

_CROP_TRIES = 10
CROP_DRAWS = 3 + 2 * _CROP_TRIES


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
