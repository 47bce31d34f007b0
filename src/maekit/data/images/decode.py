"""From a file's bytes to upright pixels: the 8-bit RGB that a viewer shows, or the values as they were stored."""

import math
from typing import NamedTuple

import numpy as np
import simplejpeg

from maekit.data.images import jpeg
from maekit.data.images.files import check_pixels
from maekit.data.images.formats import open_raster
from maekit.data.images.geometry import UPRIGHT, Box, Size
from maekit.data.images.pillow import decode_image, is_deep, open_image, orientation
from maekit.data.images.raster import with_bands

_MARGIN = 4  # decoded pixels; colour is interpolated from those around, so a false edge must lie clear of a crop
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}


class Header(NamedTuple):
    format: str  # as a file's extension
    size: Size  # upright
    bands: int | None  # none for a grey or colour picture of 8 bits


def read_header(data: bytes) -> Header:
    """Raises `UnreadableImage` for a file past the limits, before any pixel is decoded."""
    if raster := open_raster(data):
        return Header(raster.format, raster.shape[1:], None if raster.is_ordinary else raster.shape[0])
    image = open_image(data)
    size = image.size if orientation(image) > 4 else image.size[::-1]
    return Header(_EXTENSIONS.get(image.format or "", str(image.format).lower()), size, 1 if is_deep(image) else None)


def read_values(data: bytes) -> tuple[np.ndarray, float | None]:
    """(bands, H, W) values as they were stored, and the one that marks no data."""
    if raster := open_raster(data):
        return raster.values(), raster.nodata
    pixels = decode_image(open_image(data))
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1), None


class Picture:
    """Knows its upright size first, so that a JPEG can be decoded at no more resolution than a crop needs."""

    def __init__(self, data: bytes, reused: bool = False) -> None:
        """A `reused` picture is decoded whole, and keeps its pixels for the next view."""
        self.data = data
        self._reused = reused
        self._layout = jpeg.read_layout(data)
        self._pixels: np.ndarray | None = None  # of any other format than JPEG, at full size
        self._turn: tuple[int, int, int] | None = None
        self._by_shrink: dict[int, np.ndarray] = {}
        bare = self._layout if self._layout and not self._layout.has_exif else None
        self._stored = Box(0, 0, bare.height, bare.width) if bare else self._open()
        height, width = self._stored.size()
        check_pixels(height, width)
        self.height, self.width = (width, height) if self._turn and self._turn[0] else (height, width)

    @property
    def is_plain_jpeg(self) -> bool:
        """Upright, in ordinary colours, and not cut short."""
        return self._pixels is None and self._turn is None and self.data.endswith(jpeg.END)

    def pixels(self, spare: float = 1.0) -> np.ndarray:
        """(H, W, 3) uint8. It may be up to `spare` times smaller each way."""
        return self.part(Box(0, 0, self.height, self.width), spare)

    def part(self, box: Box, spare: float = 1.0) -> np.ndarray:
        """The same for a box. Of a JPEG, as little as possible is decoded beyond it."""
        shrink = 2 ** min(3, int(math.log2(max(1.0, spare))))
        if self._pixels is None:
            try:
                return _inside(box, *self._decode_jpeg(box, shrink), shrink)
            except ValueError:  # it objects to flaws that viewers pass over; Pillow still refuses a cut file
                self._pixels = self._turned(decode_image(open_image(self.data), turn=False))
        return _inside(box, self._pixels, self._stored, 1)

    def _open(self) -> Box:
        """Returns the extent before any turn that is still to be made."""
        if self.data.startswith(jpeg.START):
            image = open_image(self.data)
            if image.mode in ("RGB", "L"):
                self._turn = UPRIGHT.get(orientation(image))
                return Box(0, 0, image.height, image.width)
        self._pixels = _as_viewed(read_values(self.data)[0])
        return Box(0, 0, self._pixels.shape[0], self._pixels.shape[1])

    def _decode_jpeg(self, box: Box, shrink: int) -> tuple[np.ndarray, Box]:
        """Upright pixels that cover the box, and where they lie."""
        if self._layout and self.is_plain_jpeg and not self._reused and box != self._stored:
            wanted = box.grown(_MARGIN * shrink)
            if tiles := jpeg.cut(self.data, self._layout, wanted):
                return _decode(*tiles, shrink), tiles[1]
            if wanted.bottom < self.height:
                held = self._stored._replace(bottom=wanted.bottom)
                return _decode(jpeg.with_size(self.data, self._layout, held.size()), held, shrink, strict=False), held
        if shrink not in self._by_shrink:
            self._by_shrink[shrink] = _decode(self.data, self._stored, shrink)
        return self._turned(self._by_shrink[shrink]), self._stored

    def _turned(self, pixels: np.ndarray) -> np.ndarray:
        swap, rows, columns = self._turn or (0, 1, 1)
        return (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns]


def _decode(data: bytes, extent: Box, shrink: int, strict: bool = True) -> np.ndarray:
    height, width = extent.size(shrink) if shrink > 1 else (0, 0)
    return simplejpeg.decode_jpeg(data, strict=strict, min_height=height, min_width=width)


def _inside(box: Box, pixels: np.ndarray, held: Box, shrink: int) -> np.ndarray:
    """`pixels` show `held`, `shrink` times smaller."""
    top, left, (height, width) = (box.top - held.top) // shrink, (box.left - held.left) // shrink, box.size(shrink)
    return pixels[top : top + height, left : left + width]


def _as_viewed(values: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8. Integers span 16 bits and floats 0 to 1, unless the values go beyond that."""
    if values.dtype.kind == "u" and values.dtype.itemsize == 2 and len(values) == 3:
        values = (values >> 8).astype(np.uint8)
    elif values.dtype != np.uint8:
        white = 1.0 if values.dtype.kind in "fb" else 65535.0
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        low, high = min(0.0, values.min()), max(white, values.max())
        values = ((values - low) * (255 / (high - low))).round().astype(np.uint8)
    return np.require(with_bands(values, 3).transpose(1, 2, 0), requirements=["C", "W"])
