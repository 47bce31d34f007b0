"""Stochastic depth in forms for which blocks of any drop rate share one compiled graph."""

from collections.abc import Callable

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn


class SkippingBlock(Block):
    """Stochastic depth (Huang et al., 2016) that drops a fixed number of images, so that shapes stay static."""

    def forward(self, tokens: Tensor, **options: object) -> Tensor:
        if not self.training:
            return super().forward(tokens, **options)
        return self.add_paths(tokens, self._kept_rows(tokens), self._kept_rows(tokens), **options)

    def add_paths(self, tokens: Tensor, attention_rows: Tensor, mlp_rows: Tensor, **options: object) -> Tensor:
        """The part to compile. It knows the drop rate only by the number of rows."""
        tokens = _add_to_rows(tokens, attention_rows, lambda kept: self.ls1(self.attn(self.norm1(kept), **options)))
        return _add_to_rows(tokens, mlp_rows, lambda kept: self.ls2(self.mlp(self.norm2(kept))))

    def _kept_rows(self, tokens: Tensor) -> Tensor:
        count = max(1, round(len(tokens) * (1 - self.drop_path1.drop_prob)))
        rows = torch.rand(len(tokens), device=tokens.device).argsort()[:count].clone()
        torch._dynamo.maybe_mark_dynamic(rows, 0)
        return rows


def _add_to_rows(tokens: Tensor, rows: Tensor, path: Callable[[Tensor], Tensor]) -> Tensor:
    added = path(tokens.index_select(0, rows)).to(tokens.dtype)
    return tokens.index_add(0, rows, added * (tokens.shape[0] / rows.shape[0]))


class TensorDropPath(nn.Module):
    """timm's `DropPath`, with the rate in a tensor: each new number would be compiled again."""

    keep_rate: Tensor

    def __init__(self, drop_rate: float, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("keep_rate", torch.tensor(1 - drop_rate, device=device), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        kept = torch.rand(values.shape[:1] + (1,) * (values.ndim - 1), device=values.device) < self.keep_rate
        return values * (kept / self.keep_rate).to(values.dtype)


def skip_dropped_paths(network: nn.Module) -> None:
    """Only timm's plain ViT blocks change, and only where they drop paths."""
    for block in network.modules():
        if type(block) is Block and hasattr(block.drop_path1, "drop_prob"):
            block.__class__ = SkippingBlock
