"""Bare files of ViT weights, as the official MAE and DeiT scripts and most training loops save them."""

import math
import re
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from maekit.common.errors import MaekitError, require
from maekit.data.images.geometry import Size
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.convert.assemble import assemble, depth_of, mae_settings
from maekit.models.convert.keys import Weights, split_qkv, under
from maekit.models.spec import VIT_SIZES, Model, ModelSpec, distilled_architecture, unnamed_classes, vit_architecture

_OFFICIAL_DECODER_HEADS = 16
_OFFICIAL_HUGE_HEADS = 16
_FIRST_LAYER = "patch_embed.proj.weight"
_USUAL_SIDES = (224, 256, 384, 448, 512)
_CLEARLY_ALIKE = 0.3  # the cosine of neighbouring positions; random ones have about zero


def read_official(stored: dict[str, Any], file: Path, image_size: Size | None) -> Model:
    """These files state no architecture, so it is read off the shapes."""
    weights = _unwrapped(stored)
    needed = ("pos_embed", "patch_embed.proj.weight", "blocks.0.mlp.fc1.weight")
    require(all(name in weights for name in needed), f"{file} is not a maekit checkpoint, nor MAE or DeiT weights.")
    decoder = {
        re.sub(r"^(decoder_)?", "decoder.", name): tensor
        for name, tensor in weights.items()
        if name.startswith("decoder_") or name == "mask_token"
    }
    weights = {name: t for name, t in weights.items() if not name.startswith(("decoder_", "mask_token"))}
    weights |= split_qkv(decoder)

    width, channels, patch, _ = weights["patch_embed.proj.weight"].shape
    require(width in (*VIT_SIZES, 1280), f"{file} has the unusual width {width}, so its number of heads is unknown.")
    heads = VIT_SIZES[width][2] if width in VIT_SIZES else _OFFICIAL_HUGE_HEADS
    architecture, args = vit_architecture(
        width, depth_of(weights), heads, patch, len(weights["blocks.0.mlp.fc1.weight"])
    )
    if "fc_norm.weight" in weights:
        args["global_pool"] = "avg"
    positions = weights["pos_embed"][0, 1 + ("dist_token" in weights) :]
    size = _input_size(positions, patch, image_size or getattr(stored.get("args"), "input_size", None), file)
    # Of the released files with a decoder, only the `mae_visualize` ones predict raw pixels.
    normalised = getattr(stored.get("args"), "norm_pix_loss", "visualize" not in file.name)
    spec = ModelSpec(
        distilled_architecture(args["embed_dim"]) if "dist_token" in weights else architecture,
        Preprocessing(size).with_channels(channels),
        args,
        classes=unnamed_classes(len(weights.get("head.weight", ()))),
        pretraining=mae_settings(weights, _OFFICIAL_DECODER_HEADS, 0.75, normalised),
    )
    return assemble(spec, weights, str(file))


def _unwrapped(stored: dict[str, Any]) -> Weights:
    """Without a key such as `state_dict` around them, or a prefix such as `module.` before each name."""
    for weights in (stored.get("model"), stored.get("state_dict"), stored.get("model_state_dict"), stored):
        firsts = [name for name in weights if str(name).endswith(_FIRST_LAYER)] if isinstance(weights, dict) else []
        if len(firsts) == 1:
            return under(firsts[0].removesuffix(_FIRST_LAYER), weights or {})
    return {}


def _input_size(positions: Tensor, patch: int, asked: Size | int | None, file: Path) -> Size:
    """The file has only the number of patches. In trained weights, each position is much like the one below it."""
    count = len(positions)
    side = math.isqrt(count)
    widths = [width for width in range(2, count // 2 + 1) if count % width == 0]
    likeness = {width: float(F.cosine_similarity(positions[width:], positions[:-width]).mean()) for width in widths}
    if likeness and max(likeness.values()) > _CLEARLY_ALIKE and len(set(likeness.values())) == len(widths):
        width = max(likeness, key=likeness.__getitem__)
        return count // width * patch, width * patch
    size = (asked, asked) if isinstance(asked, int) else asked
    if size and math.prod(size) == count * patch**2:
        return size[0], size[1]
    if side**2 == count and (side * patch in _USUAL_SIDES or len(widths) <= 1):
        return side * patch, side * patch
    raise MaekitError(
        f"{file} has positions for {count} patches of {patch} pixels. For what size was it trained? "
        "Give that as --image_size [height,width]."
    )
