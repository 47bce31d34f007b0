"""Where a model looks."""

from typing import Any

import torch
from timm.models.vision_transformer import Attention, VisionTransformer
from torch import Tensor


def attention_maps(network: Any, images: Tensor) -> tuple[str, Tensor] | None:
    """A caption and (B, h, w) maps, or nothing for a model that has no such map."""
    if isinstance(network, VisionTransformer) and isinstance(getattr(network.blocks[-1], "attn", None), Attention):
        maps = _last_attention(network, images)
        return None if maps is None else ("Attention in the last block, averaged over heads", maps)
    if network.num_classes and (maps := _class_activation(network, images)) is not None:
        return "Evidence for the predicted class (Grad-CAM)", maps
    return None


@torch.no_grad()
def _last_attention(vit: Any, images: Tensor) -> Tensor | None:
    attention, seen = vit.blocks[-1].attn, []
    fused, attention.fused_attn = attention.fused_attn, False  # the fused kernel never forms the weights
    with attention.attn_drop.register_forward_hook(lambda module, inputs, weights: seen.append(weights)):
        vit.forward_features(images)
    attention.fused_attn = fused
    grid, prefix = getattr(vit.patch_embed, "grid_size", None), getattr(vit, "num_prefix_tokens", 1)
    if not seen or grid is None or seen[0].shape[-1] != prefix + grid[0] * grid[1]:
        return None
    askers = slice(0, 1) if vit.global_pool == "token" else slice(prefix, None)  # the tokens that the head reads
    return seen[0][:, :, askers, prefix:].mean(dim=(1, 2)).unflatten(1, grid)


def _class_activation(network: Any, images: Tensor) -> Tensor | None:
    with torch.no_grad():
        features = network.forward_features(images)
    if not isinstance(features, Tensor) or features.ndim != 4:
        return None
    features.requires_grad_()
    (gradient,) = torch.autograd.grad(network.forward_head(features).amax(dim=1).sum(), features)
    maps = (features.detach() * gradient).sum(dim=3 if getattr(network, "output_fmt", "") == "NHWC" else 1).relu()
    return maps if maps[0].numel() > 1 else None
