"""From file bytes to the upright RGB picture that a viewer shows."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import pi_heif
import simplejpeg
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from maekit.common.errors import UnreadableImage, first_line
from maekit.data.images import jpeg
from maekit.data.images.files import MAX_PIXELS
from maekit.data.images.geometry import Box

_PILLOW_LIMIT_LOCK = threading.Lock()
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_MARGIN = 4  # decoded pixels; colour is interpolated from those around, so a false edge must lie clear of a crop
# EXIF orientation to: swap the axes, then the direction of the rows, and of the columns.
_UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


def read_header(data: bytes) -> Image.Image:
    """An image whose format and size are known and allowed, but whose pixels are not yet decoded."""
    try:
        with _pillow_limit_lifted():
            image = _open(data)
    except Exception:  # Pillow's parsers fail in many ways
        raise UnreadableImage("not an image" if data else "the file is empty") from None
    if image.width * image.height > MAX_PIXELS:
        raise _too_large()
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


class Picture:
    """Knows its upright size first, so that a JPEG can be decoded at no more resolution than a crop needs."""

    def __init__(self, data: bytes, reused: bool = False) -> None:
        """A `reused` picture is decoded whole, and keeps its pixels for the next view."""
        self.data, self._reused, self._layout = data, reused, jpeg.read_layout(data)
        self._pixels: np.ndarray | None = None  # from Pillow, at full size
        self._turn: tuple[int, int, int] | None = None
        self._by_shrink: dict[int, np.ndarray] = {}
        bare = self._layout if self._layout and not self._layout.has_exif else None
        self._stored = Box(0, 0, bare.height, bare.width) if bare else self._open()
        height, width = self._stored.size()
        if height * width > MAX_PIXELS:
            raise _too_large()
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
                self._pixels = self._turned(_decode_with_pillow(read_header(self.data), turn=False))
        return _inside(box, self._pixels, self._stored, 1)

    def _open(self) -> Box:
        """Returns the extent before any turn that is still to be made."""
        image = read_header(self.data)
        if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
            self._turn = _UPRIGHT.get(_orientation(image))
            return Box(0, 0, image.height, image.width)
        self._pixels = _decode_with_pillow(image)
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


def _too_large() -> UnreadableImage:
    return UnreadableImage(f"past the limit of {MAX_PIXELS // 10**6} megapixels")


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not spoil the picture
        return 1


def _decode_with_pillow(image: Image.Image, turn: bool = True) -> np.ndarray:
    is_large = image.width * image.height > (Image.MAX_IMAGE_PIXELS or math.inf)
    try:
        with _pillow_limit_lifted() if is_large else nullcontext():
            image.load()
        if turn:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # Pillow's own conversion clips these to white or black
            image = Image.fromarray(_to_8_bits(np.asarray(image)))
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image.convert("RGB"))
    except Exception as error:
        raise UnreadableImage(f"cut short or damaged ({first_line(error)})") from None


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """Integers span 16 bits and floats 0 to 1, unless the values go beyond that."""
    white = 1.0 if values.dtype.kind == "f" else 65535.0
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = min(0.0, values.min()), max(white, values.max())
    return ((values - low) * (255 / (high - low))).round().astype(np.uint8)
