"""Fitting a model's preprocessing to the data: its channels, its value range, and how much of each image it sees."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from maekit.common.errors import require
from maekit.data.images.preprocessing import Preprocessing, Range
from maekit.data.loading.profile import Profile


@dataclass(frozen=True)
class PixelConfig:
    """How pixels become a model's input. By default, training takes these from the data and stores them."""

    range: tuple[float, float] | tuple[tuple[float, float], ...] | None = None
    """The stored values that count as black and white: [low,high], or one such pair for each channel."""
    channels: Literal[1, 3] | None = None
    """Read grey and colour images as grey, or as colour."""
    fit: Literal["crop", "whole"] | None = None
    """`crop` scores the centre of each image. `whole` squeezes all of it into the input, as inspection needs."""

    def __post_init__(self) -> None:
        require(all(low < high for low, high in self._pairs()), "In --pixels.range, each low must be below its high.")

    def value_range(self, channels: int) -> tuple[Range, ...] | None:
        pairs = self._pairs()
        require(
            len(pairs) in (0, 1, channels),
            f"--pixels.range takes one pair, or one for each of the {channels} channels.",
        )
        return (pairs * channels if len(pairs) == 1 else pairs) or None

    def _pairs(self) -> tuple[Range, ...]:
        return tuple((float(low), float(high)) for low, high in np.reshape(self.range or (), (-1, 2)))


def with_values_of_data(start: Preprocessing, profile: Profile, config: PixelConfig) -> Preprocessing:
    """The range that `start` has is kept if it suits the data, as trained weights expect it."""
    bands = profile.bands
    require(not config.channels or bands in (None, 1, 3), f"--pixels.channels would drop some of the {bands} bands.")
    channels = config.channels or bands or (start.channels if start.channels in (1, 3) else 3)
    value_range = config.value_range(channels)
    if value_range is None and bands is None:
        usual = Preprocessing(start.size)
        return (
            replace(start, mean=usual.mean, std=usual.std, value_range=None) if start.value_range else start
        ).with_channels(channels)
    if start.value_range and start.channels == channels:
        suits = start.value_range == value_range if value_range else not profile.is_far_from(start.value_range)
        if suits:
            return start
    value_range = value_range or profile.value_range(channels)
    mean, std = profile.statistics(value_range)
    return replace(start, value_range=value_range, mean=mean, std=std)


def with_fit(preprocessing: Preprocessing, fit: str) -> Preprocessing:
    return replace(preprocessing, squash=True, crop_pct=1.0) if fit == "whole" else replace(preprocessing, squash=False)
