"""A JPEG's structure, read directly: its size without Pillow's slow parser, and the bytes that a crop needs."""

import struct
from dataclasses import dataclass

import numpy as np

from maekit.data.images.geometry import Box, Size

END = b"\xff\xd9"
START = b"\xff\xd8"
_PROGRESSIVE = 0xC2
_FRAMES = (0xC0, 0xC1, _PROGRESSIVE)
_FIRST_RESTART, _RESTART_KINDS = 0xD0, 8
_SCAN, _RESTART_INTERVAL, _METADATA = 0xDA, 0xDD, 0xE1
_SEGMENT = struct.Struct(">BBH")  # 0xFF, its kind, and its length
_FRAME = struct.Struct(">4xBHHBxB")  # bits, height, width, channels, and the first channel's sampling


@dataclass(frozen=True)
class Layout:
    height: int
    width: int
    has_exif: bool
    frame: int  # where the header that holds the size starts
    scan: int  # where the coded pixels start
    tile: tuple[int, int] | None  # the pixels between two restart markers, which decode on their own


def read_layout(data: bytes) -> Layout | None:
    """None for anything but an 8-bit grey or colour JPEG with regular headers."""
    if not data.startswith(START):
        return None
    place, frame, interval, has_exif, kind = len(START), 0, 0, False, 0
    while kind != _SCAN:
        if place + _FRAME.size > len(data):
            return None
        flag, kind, length = _SEGMENT.unpack_from(data, place)
        if flag != 0xFF or kind == 0xFF:
            return None
        if kind in _FRAMES:
            frame = place
        elif kind == _RESTART_INTERVAL:
            interval = int.from_bytes(data[place + 4 : place + 6])
        elif kind == _METADATA:
            has_exif |= data.startswith(b"Exif", place + 4)
        place += 2 + length
    bits, height, width, channels, sampling = _FRAME.unpack_from(data, frame)
    if not (frame and bits == 8 and channels in (1, 3) and height and width):
        return None
    down, across = (8 * (sampling & 15), 8 * (sampling >> 4)) if channels == 3 else (8, 8)  # a block's pixels
    tiled = interval and down and across and data[frame + 1] != _PROGRESSIVE and -(-width // across) % interval == 0
    return Layout(height, width, has_exif, frame, place, (down, across * interval) if tiled else None)


def restart_interval(width: int) -> int:
    """The 16-pixel blocks per tile for a new JPEG. Tiles line up in columns only if this divides a row."""
    blocks = -(-width // 16)
    return next((count for count in range(2, blocks) if blocks % count == 0), blocks)


def cut(data: bytes, layout: Layout, box: Box) -> tuple[bytes, Box] | None:
    """A smaller JPEG of whole tiles that cover the box, and where they lie. Tiles are copied, not coded again."""
    if layout.tile is None:
        return None
    (down, across), height, width = layout.tile, layout.height, layout.width
    rows, columns = -(-height // down), -(-width // across)
    top, left = max(0, box.top) // down, max(0, box.left) // across
    bottom, right = min(rows, -(-box.bottom // down)), min(columns, -(-box.right // across))
    if (bottom - top, right - left) == (rows, columns):
        return None
    coded = np.frombuffer(data, np.uint8, offset=layout.scan)
    flags = np.flatnonzero(coded[:-1] == 0xFF)
    markers = flags[coded[flags + 1] != 0]  # one after each tile; 0xFF 0x00 is an escaped byte
    if len(markers) != rows * columns:
        return None
    edges = np.concatenate([[0], markers + 2])
    starts, ends = (side.reshape(rows, columns)[top:bottom, left:right] for side in (edges[:-1], edges[1:]))
    tiles = np.concatenate([coded[a:b] for a, b in zip(starts[:, 0].tolist(), ends[:, -1].tolist(), strict=True)])
    tiles[(ends - starts).cumsum() - 1] = _FIRST_RESTART + np.arange(starts.size) % _RESTART_KINDS
    held = Box(top * down, left * across, min(height, bottom * down), min(width, right * across))
    return b"".join([with_size(data[: layout.scan], layout, held.size()), tiles[:-2].data, END]), held


def with_size(data: bytes, layout: Layout, size: Size) -> bytes:
    """If only the height shrinks, a decoder stops early and skips the rows below, which is most of their cost."""
    place = layout.frame + 5
    return b"".join([data[:place], struct.pack(">HH", *size), memoryview(data)[place + 4 :]])
