"""From file bytes to the upright RGB picture that a viewer shows."""

import io
import math
import warnings

import numpy as np
import pi_heif
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from maekit.batch import Size
from maekit.data import jpeg
from maekit.data.image_files import MAX_PIXELS
from maekit.errors import UnreadableImage, first_line

pi_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # such an image is refused by name

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
_ROW_MARGIN = 32  # colour is interpolated from the rows around, so a false bottom edge must lie well below a crop
# EXIF orientation to: swap the axes, then the direction of the rows, and of the columns.
_UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


def read_header(data: bytes) -> Image.Image:
    """An image whose format and size are known and allowed, but whose pixels are not yet decoded."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception:  # Pillow's parsers fail in many ways
        raise UnreadableImage("not an image" if data else "the file is empty") from None
    if image.width * image.height > MAX_PIXELS:
        raise _too_large()
    return image


class Picture:
    """Knows its upright size first, so that a JPEG can be decoded at no more resolution than a crop needs."""

    def __init__(self, data: bytes, reused: bool = False) -> None:
        """A `reused` picture is decoded to its last row, and keeps its pixels for the next view."""
        self.data, self._reused = data, reused
        self._pixels: np.ndarray | None = None
        self._turn: tuple[int, int, int] | None = None
        self._by_shrink: dict[int, np.ndarray] = {}
        self._stored_size = jpeg.bare_size(data) or self._open()
        if math.prod(self._stored_size) > MAX_PIXELS:
            raise _too_large()
        self.height, self.width = self._stored_size[:: -1 if self._turn and self._turn[0] else 1]

    def _open(self) -> Size:
        """Returns the size before any turn that is still to be made."""
        image = read_header(self.data)
        if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
            self._turn = _UPRIGHT.get(_orientation(image))
            return image.height, image.width
        self._pixels = _decode_with_pillow(image)
        return self._pixels.shape[0], self._pixels.shape[1]

    @property
    def is_plain_jpeg(self) -> bool:
        """Upright, in ordinary colours, and not cut short."""
        return self._pixels is None and self._turn is None and self.data.endswith(jpeg.END)

    def pixels(self, spare: float = 1.0, rows: int | None = None) -> np.ndarray:
        """(H, W, 3) uint8. It may be up to `spare` times smaller each way, and may end after the top `rows`."""
        if self._pixels is not None:
            return self._pixels
        shrink = 2 ** min(3, int(math.log2(max(1.0, spare))))
        if not self._reused:
            return self._decode(shrink, rows)
        if shrink not in self._by_shrink:
            self._by_shrink[shrink] = self._decode(shrink, None)
        return self._by_shrink[shrink]

    def _decode(self, shrink: int, rows: int | None) -> np.ndarray:
        data, (height, width) = self.data, self._stored_size
        if rows and rows + _ROW_MARGIN < height and self.is_plain_jpeg:
            height = rows + _ROW_MARGIN
            data = jpeg.with_height(data, height)
        smallest = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)} if shrink > 1 else {}
        try:
            pixels = simplejpeg.decode_jpeg(data, strict=data is self.data, **smallest)
        except ValueError:  # it objects to flaws that viewers pass over; Pillow still refuses a cut file
            return _decode_with_pillow(read_header(self.data))
        if self._turn is None:
            return pixels
        swap, rows, columns = self._turn
        return (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns]


def _too_large() -> UnreadableImage:
    return UnreadableImage(f"past the limit of {MAX_PIXELS // 10**6} megapixels")


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not spoil the picture
        return 1


def _decode_with_pillow(image: Image.Image) -> np.ndarray:
    try:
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
