"""Sizes and boxes, in pixels."""

import math
from typing import NamedTuple

Size = tuple[int, int]  # height, width
# EXIF orientation to: swap the axes, then the direction of the rows, and of the columns.
UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


class Box(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    def size(self, shrink: int = 1) -> Size:
        return math.ceil((self.bottom - self.top) / shrink), math.ceil((self.right - self.left) / shrink)

    def grown(self, margin: int) -> "Box":
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)
