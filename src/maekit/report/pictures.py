"""Pictures made of images: reconstructions, thumbnails and heat maps."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

_HIDDEN_GREY = 128
_SMALLEST_TILE = 96
_GAP = 4
_SHEET_WIDTH = 1400


def to_picture(pixels: Tensor) -> Image.Image:
    """(3, H, W) from 0 to 255, with NaN for hidden pixels. Small images are enlarged without smoothing."""
    array = pixels.nan_to_num(_HIDDEN_GREY).clamp(0, 255).round().byte().permute(1, 2, 0).cpu().numpy()
    picture = Image.fromarray(array)
    zoom = math.ceil(_SMALLEST_TILE / max(picture.size))
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)


def side_by_side(versions: Sequence[Tensor]) -> Image.Image:
    """Each image's versions in a strip, and the strips in rows."""
    strips = [[to_picture(pixels) for pixels in strip] for strip in zip(*versions, strict=True)]
    tile_width, tile_height = (side + _GAP for side in strips[0][0].size)
    strip_width = len(versions) * tile_width + 3 * _GAP
    columns = max(1, min(len(strips), _SHEET_WIDTH // strip_width))
    size = (columns * strip_width - 4 * _GAP, math.ceil(len(strips) / columns) * tile_height - _GAP)
    sheet = Image.new("RGB", size, "white")
    for number, strip in enumerate(strips):
        row, column = divmod(number, columns)
        for place, tile in enumerate(strip):
            sheet.paste(tile, (column * strip_width + place * tile_width, row * tile_height))
    return sheet


def spotlight(pixels: Tensor, heat: Tensor) -> Tensor:
    """Tint (B, 3, H, W) images by (B, h, w) maps: warm where the map is high, dark where it is low."""
    heat = F.interpolate(heat[:, None].float(), pixels.shape[2:], mode="bilinear")
    low, high = heat.amin((2, 3), keepdim=True), heat.amax((2, 3), keepdim=True)
    heat = (heat - low) / (high - low).clamp_min(1e-12)
    ramp = (3 * heat - heat.new_tensor([0.0, 1.0, 2.0]).view(1, 3, 1, 1)).clamp(0, 1)  # black, red, yellow, white
    return 0.45 * pixels + 0.55 * 255 * ramp
