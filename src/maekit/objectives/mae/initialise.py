"""Starting weights: the paper's, and a start at which attention is already local."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maekit.common.errors import require
from maekit.data.images.geometry import Size
from maekit.objectives.mae.decoders import Attention, CrossAttentionDecoder
from maekit.objectives.mae.positions import sincos_table
from maekit.objectives.masking import MaskedObjective

_FREQUENCIES = (0.25, 1.3)  # radians per patch: together they peak over about two patches
_SHARPNESS = 2.0
_RANDOM_SHARE = 0.3  # what is left of the usual weights, where they would drown the positions


@torch.no_grad()
def initialise_encoder(vit: Any) -> None:
    """The paper's starting weights, for an encoder that has none."""
    require(vit.embed_dim % 4 == 0, "The ViT's width must be a multiple of 4, for its position table.")
    initialise_linear_layers(vit)
    nn.init.xavier_uniform_(vit.patch_embed.proj.weight.flatten(1))
    nn.init.normal_(vit.cls_token, std=0.02)
    vit.pos_embed.copy_(sincos_table(vit.patch_embed.grid_size, vit.embed_dim))


def initialise_linear_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            # The paper draws query, key and value as one matrix, whose fan-out is three times as large.
            nn.init.xavier_uniform_(layer.weight, gain=0.5**0.5 if name.endswith((".q", ".k", ".v")) else 1.0)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def start_local(model: MaskedObjective) -> None:
    """Aim each head at a neighbouring patch, as a convolution does, since a short run has little time to learn that.

    It is in the spirit of mimetic initialisation (Trockman and Kolter, 2023).
    """
    vit, decoder, grid = model.network, model.decoder, model.network.patch_embed.grid_size
    temperature = 4 * max(grid)  # at the paper's, most channels barely change across the image
    vit.pos_embed.copy_(sincos_table(grid, vit.embed_dim, temperature))
    for block in vit.blocks:
        query, key, _ = block.attn.qkv.weight.chunk(3)
        _aim(query, vit.pos_embed, grid, block.attn.num_heads, distance=1)
        _aim(key, vit.pos_embed, grid, block.attn.num_heads, distance=0)
        for layer in (block.attn.proj, block.mlp.fc2):
            layer.weight.mul_(_RANDOM_SHARE)
    if isinstance(decoder, CrossAttentionDecoder):
        decoder.pos_embed.copy_(sincos_table(grid, decoder.pos_embed.shape[-1], temperature))
        decoder.mixture.fill_(1 / len(vit.blocks))
        for attention in (module for module in decoder.modules() if isinstance(module, Attention)):
            _aim(attention.q.weight, decoder.pos_embed, grid, attention.heads, distance=1)
            _aim(attention.k.weight, vit.pos_embed, grid, attention.heads, distance=0)


def _aim(weight: Tensor, table: Tensor, grid: Size, heads: int, distance: float) -> None:
    """Make each head's rows turn a position into the waves of the place `distance` away, in that head's direction.

    The product of two places' waves is greatest where the places coincide.
    """
    width = len(weight) // heads
    angles = (torch.arange(heads) + 0.5) * 2 * math.pi / heads
    places = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1]))[:, None]  # (patches, 1, 2)
    places = places + distance * torch.stack([angles.sin(), angles.cos()], dim=1)
    phases = (places[..., None] * torch.linspace(*_FREQUENCIES, width // 4)).flatten(2)
    waves = F.pad(torch.cat([phases.sin(), phases.cos()], dim=2), (0, width % 4)).flatten(1)  # (patches, rows)
    positions = F.layer_norm(table[0, 1:], table.shape[-1:])
    ridge = len(positions) / 4 * torch.eye(table.shape[-1])
    fitted = torch.linalg.solve(positions.T @ positions + ridge, positions.T @ waves).T
    weight.mul_(_RANDOM_SHARE).add_(fitted, alpha=_SHARPNESS)
