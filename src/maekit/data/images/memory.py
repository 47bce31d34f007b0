"""An image as Python holds it, in the bytes that every reader here takes."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image

from maekit.common.errors import UnreadableImage
from maekit.data.images.files import read_file
from maekit.data.images.pillow import decode_image


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_one_image(value: Any) -> bool:
    """An array of four dimensions is a batch."""
    is_array = hasattr(value, "__array__") and hasattr(value, "dtype") and value.ndim in (2, 3)
    return is_array or is_path(value) or isinstance(value, bytes | bytearray | memoryview | Image.Image)


def image_bytes(image: Any) -> bytes:
    """Of a path, a file's bytes, a PIL image, or an array or tensor as (H, W), (H, W, C) or (C, H, W)."""
    if is_path(image):
        return read_file(os.path.expanduser(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not is_one_image(image):
        raise UnreadableImage(f"a {type(image).__name__} is not a path, bytes, a PIL image or an array of pixels")
    if isinstance(image, Image.Image):
        values = decode_image(image, in_place=False)
    else:
        values = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
    if values.dtype == np.int64 and values.size and 0 <= values.min() <= values.max() <= 255:  # NumPy's default type
        values = values.astype(np.uint8)
    stored = io.BytesIO()
    np.save(stored, values)
    return stored.getvalue()
