"""Sizes and boxes, in pixels."""

import math
from typing import NamedTuple

Size = tuple[int, int]  # height, width


class Box(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    def size(self, shrink: int = 1) -> Size:
        return math.ceil((self.bottom - self.top) / shrink), math.ceil((self.right - self.left) / shrink)

    def grown(self, margin: int) -> "Box":
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)
