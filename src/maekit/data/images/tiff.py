"""TIFF files through tifffile, which keeps every band and bit."""

import io
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tifffile

from maekit.data.images.geometry import UPRIGHT
from maekit.data.images.raster import Raster, bands_first, not_one_picture

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_UNSPECIFIED = 0  # an extra sample that is a band, and not alpha
_ORIENTATION_TAG, NODATA_TAG = 274, 42113
_NOT_LAYOUT = {306, 33550, 33922, 34264, 34735, 34736, 34737, 42112}  # tags for the date and the place on Earth
_VALUE_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8}  # by a tag's type; the rest have one
_MAX_REMEMBERED = 256
_remembered: dict[bytes, "_Layout"] = {}


@dataclass(frozen=True)
class _Layout:
    stored_shape: tuple[int, ...]
    stored_dtype: np.dtype
    offset: int | None  # where the values start, if they lie there in one plain block
    arrange: Callable[[np.ndarray], np.ndarray]  # from the stored array to upright bands
    shape: tuple[int, int, int]
    nodata: float | None

    def decode(self, data: bytes) -> np.ndarray:
        if self.offset is None:
            return self.arrange(tifffile.imread(io.BytesIO(data), maxworkers=1))
        return self.arrange(np.ndarray(self.stored_shape, self.stored_dtype, data, self.offset))


def open_tiff(data: bytes) -> Raster | None:
    """None for a picture that Pillow shows better: one with a palette, inks or 8-bit transparency.

    Parsing takes longer than all the rest for a small image, so files with the same tags share one parse.
    """
    key = _tags_of(data)
    layout = _remembered.get(key) or _parse(data)
    if layout is None:
        return None
    if key and layout.offset is not None and len(_remembered) < _MAX_REMEMBERED:
        _remembered[key] = layout
    return Raster(
        "tif", layout.shape, layout.stored_dtype.newbyteorder("="), partial(layout.decode, data), layout.nodata
    )


def _tags_of(data: bytes) -> bytes:
    """All that decides the layout of a plain little-endian TIFF of one page. Empty for any other."""
    if not data.startswith(TIFF_STARTS[0]):
        return b""
    (start,) = struct.unpack_from("<I", data, 4)
    end = start + 2 + 12 * struct.unpack_from("<H", data, start)[0]
    parts = []
    for tag, kind, count, place in struct.iter_unpack("<HHII", data[start + 2 : end]):
        size = count * _VALUE_BYTES.get(kind, 1)
        if tag not in _NOT_LAYOUT:
            parts.append(b"%d %d %d %b" % (tag, kind, count, data[place : place + size] if size > 4 else b"%d" % place))
    return b"".join(parts) if data[end : end + 4] == bytes(4) else b""


def _parse(data: bytes) -> _Layout | None:
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series: Any = file.series[0]
        page = series.keyframe
        shape, to_bands = _band_axis(series.get_shape(squeeze=False), series.get_axes(squeeze=False), series.shape)
        colours = page.samplesperpixel - len(page.extrasamples)
        alpha = [colours + index for index, kind in enumerate(page.extrasamples) if kind != _UNSPECIFIED]
        is_plain = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        if not is_plain or page.bitspersample < 8 or (alpha and page.bitspersample == 8 and shape[0] in (2, 4)):
            return None
        turn = UPRIGHT.get(page.tags.valueof(_ORIENTATION_TAG, 1))
        white = None
        if page.photometric == _WHITE_IS_ZERO:
            white = {"u": 2**page.bitspersample - 1, "i": -1}.get(series.dtype.kind, 0)
        height, width = shape[:0:-1] if turn and turn[0] else shape[1:]
        nodata = page.tags.valueof(NODATA_TAG)
        return _Layout(
            series.shape,
            np.dtype(file.byteorder + series.dtype.char),
            page.dataoffsets[0] if page.is_final and len(file.pages) == 1 and page.shape == series.shape else None,
            partial(_arranged, to_bands, shape, alpha, white, turn),
            (shape[0] - len(alpha), height, width),
            None if nodata is None else float(nodata.replace(",", ".")),
        )


def _band_axis(
    shape: tuple[int, ...], axes: str, squeezed: tuple[int, ...]
) -> tuple[tuple[int, int, int], Callable[[np.ndarray], np.ndarray]]:
    """Samples and channels are bands. Depths, times and plain pages make a stack."""
    sizes = dict(zip(axes, shape, strict=True))
    others = "".join(axis for axis, size in zip(axes, shape, strict=True) if size > 1 and axis not in "YX")
    if others == "Q" and len(squeezed) == 3 and squeezed[2] < min(squeezed[:2]):  # tifffile's form of (H, W, bands)
        return bands_first(squeezed)
    if others not in ("", "S", "C"):
        raise not_one_picture(f"a TIFF of {' x '.join(map(str, squeezed))} whose first axis is not marked as channels")
    bands, height, width = sizes.get(others, 1), sizes["Y"], sizes["X"]
    if others and axes.index(others) > axes.index("X"):
        return (bands, height, width), lambda values: values.reshape(height, width, bands).transpose(2, 0, 1)
    return (bands, height, width), np.asarray


def _arranged(
    to_bands: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, int, int],
    alpha: list[int],
    white: int | None,
    turn: tuple[int, int, int] | None,
    stored: np.ndarray,
) -> np.ndarray:
    values = to_bands(stored).reshape(shape)
    if alpha:
        values = np.delete(values, alpha, axis=0)
    if white is not None:
        values = white - values
    if turn:
        values = (values.swapaxes(1, 2) if turn[0] else values)[:, :: turn[1], :: turn[2]]
    return values
