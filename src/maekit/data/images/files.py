"""What counts as an image file, and how large one may be."""

import os

import xxhash

from maekit.common.errors import UnreadableImage

MAX_PIXELS = 250_000_000
MAX_DECODED_BYTES = 3 * MAX_PIXELS
MAX_BYTES = 512 * 2**20
IMAGE_EXTENSIONS = frozenset(
    ["jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "heic", "heif", "avif", "ppm", "pgm"]
) | {"npy", "dcm", "dicom"}


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_litter(name: str) -> bool:
    """Whether a file or folder name is one that operating systems and tools leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN")


def checksum(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)


def check_pixels(height: int, width: int, bytes_per_pixel: int = 3) -> None:
    if height * width > MAX_PIXELS:
        raise UnreadableImage(f"past the limit of {MAX_PIXELS // 10**6} megapixels")
    if height * width * bytes_per_pixel > MAX_DECODED_BYTES:
        raise UnreadableImage(f"its bands are past the limit of {MAX_DECODED_BYTES // 10**6} MB when decoded")


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise UnreadableImage(f"{size / 2**20:,.0f} MiB is past the limit of {MAX_BYTES // 2**20} MiB")


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            check_bytes(os.fstat(file.fileno()).st_size)
            return file.readall()
    except OSError as error:
        raise UnreadableImage(error.strerror) from None
