"""Images as the numbers that were stored: any depth, and any number of bands."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from maekit.common.errors import MaekitError, UnreadableImage, first_line
from maekit.data.images.files import check_pixels

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_LARGEST_VALUE = 1e30  # beyond it, a float is one of the usual marks for no data


@dataclass(frozen=True)
class Raster:
    """Its shape is known, and is within the limits, before anything is decoded."""

    format: str  # as a file's extension
    shape: tuple[int, int, int]  # bands, height and width, upright
    dtype: np.dtype
    decode: Callable[[], np.ndarray]
    nodata: float | None = None

    def __post_init__(self) -> None:
        if self.dtype.kind not in "buif" or 0 in self.shape:
            raise UnreadableImage(f"it holds {self.dtype} values in the shape {self.shape}, which are not pixels")
        check_pixels(*self.shape[1:], self.shape[0] * self.dtype.itemsize)

    @property
    def is_ordinary(self) -> bool:
        """Whether it is a grey or colour picture of 8 bits."""
        return self.dtype == np.uint8 and self.shape[0] in (1, 3)

    def values(self) -> np.ndarray:
        """(bands, H, W)."""
        try:
            return self.decode().reshape(self.shape)
        except MaekitError:
            raise
        except Exception as error:  # each codec has its own
            raise UnreadableImage(f"cut short or damaged ({first_line(error)})") from None


def as_floats(values: np.ndarray, nodata: float | None) -> np.ndarray:
    """A float32 copy, with NaN where there is no data."""
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, order="C")
        if values.dtype.kind == "f":
            floats[np.abs(floats) > _LARGEST_VALUE] = np.nan
        if nodata is not None:
            floats[floats == np.float32(nodata)] = np.nan
    return floats


def with_bands(values: np.ndarray, count: int) -> np.ndarray:
    """Grey and colour convert to each other. No other band is ever made up or dropped."""
    if len(values) == count:
        return values
    if (len(values), count) == (1, 3):
        return values.repeat(3, axis=0)
    if (len(values), count) == (3, 1):
        return np.tensordot(LUMA, values, 1)[None]
    raise UnreadableImage(f"it has {len(values)} band(s), and the model takes {count}")


def bands_first(shape: tuple[int, ...]) -> tuple[tuple[int, int, int], Callable[[np.ndarray], np.ndarray]]:
    """For an array that does not name its axes: its shape as a raster, and the function that gives it that shape."""
    sides = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    if len(sides) == 2:
        return (1, sides[0], sides[1]), np.asarray
    if len(sides) == 3 and sides[2] < min(sides[:2]):
        return (sides[2], sides[0], sides[1]), lambda values: np.moveaxis(values, -1, -3)
    if len(sides) == 3 and 2 * sides[0] <= min(sides[1:]):
        return (sides[0], sides[1], sides[2]), np.asarray
    raise not_one_picture(f"an array of {' x '.join(map(str, shape))}")


def not_one_picture(what: str) -> UnreadableImage:
    return UnreadableImage(f"it is {what}: a stack or a volume, not one picture. Save each slice on its own")
