"""Fixed 2-D sine-cosine position tables."""

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from maekit.data.images.geometry import Size


def sincos_table(grid: Size, width: int, temperature: float = 10000) -> Tensor:
    """(1, 1 + patches, width), ordered [sin x, cos x, sin y, cos y] as in the published MAE weights.

    The first row is the class token's, and is zero.
    """
    frequencies = temperature ** -torch.linspace(0, 1, width // 4 + 1, dtype=torch.float64)[:-1]
    rows, columns = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij")
    x, y = (axis.reshape(-1, 1) * frequencies for axis in (columns, rows))
    table = torch.cat([x.sin(), x.cos(), y.sin(), y.cos()], dim=1)
    return torch.cat([torch.zeros(1, width), table.float()])[None]


def table_for(table: Tensor, full_grid: Size, grid: Size) -> Tensor:
    """The (1 + patches, width) positions for an image that may be smaller than the model's own size."""
    return (table if grid == full_grid else resample_abs_pos_embed(table, grid, full_grid, antialias=False))[0]
