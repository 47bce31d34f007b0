"""ViT blocks that leave out work whose result is never used: unread tokens, and dropped paths."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Attention, Block
from torch import Tensor, nn

_PLAIN_MODELS = ("VisionTransformer", "VisionTransformerDistilled")


class PrefixBlock(Block):
    """In training, it returns only the first `prefix` tokens, with the values and gradients of the whole block."""

    prefix: int

    def forward(self, tokens: Tensor, **options: object) -> Tensor:
        if not self.training:
            return super().forward(tokens, **options)
        attention, normed, width = self.attn, self.norm1(tokens), tokens.shape[-1]
        weight, bias = attention.qkv.weight, attention.qkv.bias
        query = F.linear(normed[:, : self.prefix], weight[:width], bias[:width])
        key, value = F.linear(normed, weight[width:], bias[width:]).chunk(2, dim=-1)
        q, k, v = (part.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for part in (query, key, value))
        attended = ((q * attention.scale) @ k.transpose(-2, -1)).softmax(dim=-1) @ v
        attended = attention.proj_drop(attention.proj(attended.transpose(1, 2).flatten(2)))
        tokens = tokens[:, : self.prefix] + self.drop_path1(self.ls1(attended))
        return tokens + self.drop_path2(self.ls2(self.mlp(self.norm2(tokens))))


def skip_unread_tokens(network: Any) -> None:
    """Does nothing to a network with any part that the shortcut does not reproduce."""
    if type(network).__name__ not in _PLAIN_MODELS or network.global_pool != "token":
        return
    last = network.blocks[-1]
    if type(last) is not Block or type(last.attn) is not Attention:
        return
    attention = last.attn
    plain = all(isinstance(norm, nn.Identity) for norm in (attention.q_norm, attention.k_norm, attention.norm))
    plain = plain and attention.gate is None and not attention.attn_drop.p and attention.qkv.bias is not None
    if plain and attention.attn_dim == network.embed_dim:
        last.__class__, last.prefix = PrefixBlock, network.num_prefix_tokens


class SkippingBlock(Block):
    """Stochastic depth (Huang et al., 2016) that drops a fixed number of images, so that shapes stay static."""

    def forward(self, tokens: Tensor, **options: object) -> Tensor:
        if not self.training:
            return super().forward(tokens, **options)
        tokens = self._add_to_some(tokens, lambda kept: self.ls1(self.attn(self.norm1(kept), **options)))
        return self._add_to_some(tokens, lambda kept: self.ls2(self.mlp(self.norm2(kept))))

    def _add_to_some(self, tokens: Tensor, path: Callable[[Tensor], Tensor]) -> Tensor:
        count = max(1, round(len(tokens) * (1 - self.drop_path1.drop_prob)))
        rows = torch.rand(len(tokens), device=tokens.device).argsort()[:count]
        return tokens.index_add(0, rows, path(tokens.index_select(0, rows)).to(tokens.dtype), alpha=len(tokens) / count)


def skip_dropped_paths(network: nn.Module) -> bool:
    """Returns whether the network has any block that can."""
    blocks = [block for block in network.modules() if type(block) is Block and hasattr(block.drop_path1, "drop_prob")]
    for block in blocks:
        block.__class__ = SkippingBlock
    return bool(blocks)
