"""The bytes that a shard stores for an image. Packing never lowers an image's depth or drops a band."""

import io
import math
from dataclasses import dataclass

import numpy as np
import tifffile
from PIL import Image

from maekit.data.images.decode import Picture, read_header, read_values
from maekit.data.images.jpeg import restart_interval
from maekit.data.images.raster import as_floats
from maekit.data.images.tiff import NODATA_TAG

_JPEG_QUALITY = 90
_LONGEST_JPEG_SIDE = 65_500


@dataclass(frozen=True)
class Encoding:
    max_side: int | None
    quality: int | None

    def __call__(self, data: bytes) -> tuple[str, bytes]:
        """The member's extension, which tells the true format, and its bytes."""
        header = read_header(data)
        shrink = max(1.0, max(header.size) / (self.max_side or math.inf))
        if shrink == 1 and (header.bands or self.quality is None or max(header.size) > _LONGEST_JPEG_SIDE):
            return header.format, data
        if header.bands:
            return "tif", _shrunk_tiff(data, shrink)
        jpeg = _jpeg(Picture(data), shrink, self.quality or _JPEG_QUALITY)
        return ("jpg", jpeg) if shrink > 1 or len(jpeg) < len(data) else (header.format, data)


def _jpeg(picture: Picture, shrink: float, quality: int) -> bytes:
    """Upright and without EXIF, so it is not rotated again, and in tiles, so that a crop can be decoded alone."""
    size = _shrunk(picture.width, picture.height, shrink)
    image = Image.fromarray(picture.pixels(shrink)).resize(size, Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, restart_marker_blocks=restart_interval(image.width))
    return buffer.getvalue()


def _shrunk_tiff(data: bytes, shrink: float) -> bytes:
    """A new pixel is the mean of the old ones, and has no data if one of them had none."""
    values, nodata = read_values(data)
    size = _shrunk(values.shape[2], values.shape[1], shrink)
    resized = (Image.fromarray(as_floats(band, nodata)).resize(size, Image.Resampling.BOX) for band in values)
    bands = np.stack([np.asarray(band) for band in resized])
    if values.dtype.kind in "ui":
        limits = np.iinfo(values.dtype)
        bands = (
            np.nan_to_num(bands.astype(np.float64), nan=nodata or 0)
            .round()
            .clip(limits.min, limits.max)
            .astype(values.dtype)
        )
    tags = [] if nodata is None else [(NODATA_TAG, "s", 0, f"{nodata:.17g}", True)]
    buffer = io.BytesIO()
    planar = "separate" if len(bands) > 1 else None
    tifffile.imwrite(
        buffer,
        bands if planar else bands[0],
        photometric="minisblack",
        planarconfig=planar,
        metadata=None,
        extratags=tags,
    )
    return buffer.getvalue()


def _shrunk(width: int, height: int, shrink: float) -> tuple[int, int]:
    return max(1, round(width / shrink)), max(1, round(height / shrink))
