"""Pictures for a model with a value range. They stay floats, so no depth is lost on the way."""

from functools import lru_cache

import numpy as np

from maekit.data.images.decode import read_values
from maekit.data.images.geometry import Box
from maekit.data.images.preprocessing import Range
from maekit.data.images.raster import as_floats, with_bands


class ScaledPicture:
    """Like a `Picture`, with each band's range scaled to 0 to 255. Where there is no data, it is 0."""

    def __init__(self, data: bytes, value_range: tuple[Range, ...]) -> None:
        self._values, self._nodata = read_values(data)
        self._low, self._scale = _low_and_scale(value_range)
        _, self.height, self.width = self._values.shape

    def pixels(self, spare: float = 1.0) -> np.ndarray:
        return self.part(Box(0, 0, self.height, self.width))

    def stored_values(self) -> np.ndarray:
        """(bands, H, W) float32, before scaling, with NaN where there is no data."""
        return with_bands(as_floats(self._values, self._nodata), len(self._low))

    def part(self, box: Box, spare: float = 1.0) -> np.ndarray:
        """(H, W, bands) float32. In memory each band is a plane, which is the quicker way to resize floats."""
        values = as_floats(self._values[:, box.top : box.bottom, box.left : box.right], self._nodata)
        values = with_bands(values, len(self._low))
        values -= self._low
        values *= self._scale
        np.fmax(values, 0, out=values)  # NaN too
        return np.minimum(values, 255, out=values).transpose(1, 2, 0)


@lru_cache(maxsize=16)
def _low_and_scale(value_range: tuple[Range, ...]) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array(value_range).T[..., None, None]
    return low.astype(np.float32), (255 / (high - low)).astype(np.float32)
