"""A JPEG's headers, read directly: Pillow takes longer over them than the decoder does over a thumbnail."""

import struct
from collections.abc import Iterator

from maekit.batch import Size

START, END = b"\xff\xd8", b"\xff\xd9"
_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_SCAN, _METADATA = 0xDA, 0xE1
_SEGMENT = struct.Struct(">BBH")  # 0xFF, its kind, and its length
_FRAME = struct.Struct(">4xBHHB")  # bits, height, width and channels


def bare_size(data: bytes) -> Size | None:
    """The size of an 8-bit grey or colour JPEG that has no EXIF to turn it. None for anything else."""
    size = None
    for kind, place in _segments(data):
        if kind == _METADATA and data.startswith(b"Exif", place + _SEGMENT.size):
            break
        if kind == _SCAN:
            return size
        if kind in _FRAMES:
            bits, height, width, channels = _FRAME.unpack_from(data, place)
            size = (height, width) if bits == 8 and channels in (1, 3) and height and width else None
    return None


def with_height(data: bytes, height: int) -> bytes:
    """A JPEG that claims to be shorter. The decoder then skips the rows below, which is most of their cost."""
    for kind, place in _segments(data):
        if kind in _FRAMES:
            return b"".join([data[: place + 5], height.to_bytes(2), memoryview(data)[place + 7 :]])
    return data


def _segments(data: bytes) -> Iterator[tuple[int, int]]:
    """The kind and place of each, up to the first irregularity."""
    place = len(START) if data.startswith(START) else len(data)
    while place + _FRAME.size <= len(data):
        flag, kind, length = _SEGMENT.unpack_from(data, place)
        if flag != 0xFF or kind == 0xFF:
            return
        yield kind, place
        place += 2 + length
