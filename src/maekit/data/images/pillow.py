"""The formats that Pillow reads, as a viewer shows them."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from maekit.common.errors import UnreadableImage, first_line
from maekit.data.images.files import check_pixels

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_PILLOW_LIMIT_LOCK = threading.Lock()


def open_image(data: bytes) -> Image.Image:
    """An image whose format and size are known and allowed, but whose pixels are not yet decoded."""
    try:
        with _pillow_limit_lifted():
            image = _open(data)
    except Exception:  # Pillow's parsers fail in many ways
        raise UnreadableImage("not an image" if data else "the file is empty") from None
    check_pixels(image.height, image.width)
    return image


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        return pi_heif.HeifImageFile(io.BytesIO(data))


@contextmanager
def _pillow_limit_lifted() -> Iterator[None]:
    """Pillow's limit on pixels is lower than ours, and belongs to the whole process."""
    with _PILLOW_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def orientation(image: Image.Image) -> int:
    if "exif" not in image.info:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not spoil the picture
        return 1


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def decode_image(image: Image.Image, turn: bool = True, in_place: bool = True) -> np.ndarray:
    """(H, W, 3) uint8, or for a deep grey image its (H, W) values."""
    is_large = image.width * image.height > (Image.MAX_IMAGE_PIXELS or math.inf)
    try:
        with _pillow_limit_lifted() if is_large else nullcontext():
            image.load()
        if turn and in_place:
            ImageOps.exif_transpose(image, in_place=True)
        elif turn and orientation(image) != 1:
            image = ImageOps.exif_transpose(image)
        if is_deep(image):
            return np.asarray(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    except Exception as error:
        raise UnreadableImage(f"cut short or damaged ({first_line(error)})") from None
