"""ViT blocks that do not compute the paths that they drop."""

from collections.abc import Callable

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn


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


def skip_dropped_paths(network: nn.Module) -> None:
    """Only timm's plain ViT blocks change, and only where they drop paths."""
    for block in network.modules():
        if type(block) is Block and hasattr(block.drop_path1, "drop_prob"):
            block.__class__ = SkippingBlock
