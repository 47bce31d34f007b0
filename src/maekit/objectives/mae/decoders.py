"""MAE's two decoders. Both map encoder outputs to predictions for the hidden patches."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from maekit.common.errors import require
from maekit.data.images.geometry import Size
from maekit.objectives.mae.positions import sincos_table, table_for

LayerNorm = partial(nn.LayerNorm, eps=1e-6)


@dataclass(frozen=True)
class DecoderConfig:
    """The decoder, unless --init brings one."""

    kind: Literal["self", "cross"] = "self"
    """`self` is the paper's. `cross` lets hidden patches attend only to the encoder's outputs (CrossMAE)."""
    width: int = 512
    """The size of its tokens."""
    depth: int = 8
    """Its number of blocks."""
    heads: int = 16
    """Attention heads in each block."""
    mlp_ratio: float = 4.0
    """The width of each block's MLP, as a multiple of `width`."""
    hog: float = 0.0
    """With `cross`, the share of the loss that comes from predicting oriented gradients. Pixels have the rest."""

    def __post_init__(self) -> None:
        require(min(self.width, self.depth, self.heads) > 0, "The decoder's width, depth and heads must be positive.")
        require(0 <= self.hog < 1, "--decoder.hog must be at least 0 and below 1.")


class Attention(nn.Module):
    """Multi-head attention whose queries may be fewer than, or other than, the tokens they read."""

    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.fused_attn = True  # named as in timm, so one switch picks the kernel everywhere
        self.q = nn.Linear(width, width)
        self.k = nn.Linear(context_width, width)
        self.v = nn.Linear(context_width, width)
        self.proj = nn.Linear(width, width)

    def forward(self, queries: Tensor, context: Tensor) -> Tensor:
        q, k, v = (
            tokens.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, heads, N, head width)
            for tokens in (self.q(queries), self.k(context), self.v(context))
        )
        if self.fused_attn:
            attended = F.scaled_dot_product_attention(q, k, v)
        else:
            attended = ((q * q.shape[-1] ** -0.5) @ k.transpose(-2, -1)).softmax(dim=-1) @ v
        return self.proj(attended.transpose(1, 2).flatten(2))


class DecoderBlock(nn.Module):
    def __init__(self, config: DecoderConfig, context_width: int) -> None:
        super().__init__()
        self.norm1 = LayerNorm(config.width)
        self.attn = Attention(config.width, context_width, config.heads)
        self.norm2 = LayerNorm(config.width)
        self.mlp = Mlp(config.width, int(config.width * config.mlp_ratio))

    def forward(self, tokens: Tensor, context: Tensor | None = None, first_output: int = 0) -> Tensor:
        """Attend to `context`, or else to the tokens themselves. Tokens before `first_output` are only read."""
        normed = self.norm1(tokens)
        attended = self.attn(normed[:, first_output:], normed if context is None else context)
        tokens = tokens[:, first_output:] + attended
        return tokens + self.mlp(self.norm2(tokens))


class Decoder(nn.Module):
    """The layers that both kinds have."""

    pos_embed: Tensor

    def __init__(self, config: DecoderConfig, context_width: int, grid: Size, outputs: int) -> None:
        super().__init__()
        require(
            config.width % config.heads == 0 and config.width % 4 == 0,
            f"--decoder.width {config.width} must be a multiple of 4 and of --decoder.heads {config.heads}.",
        )
        self.grid = grid
        self.grad_checkpointing = False
        self.mask_token = nn.Parameter(torch.randn(1, 1, config.width) * 0.02)
        self.register_buffer("pos_embed", sincos_table(grid, config.width))
        self.blocks = nn.ModuleList(DecoderBlock(config, context_width) for _ in range(config.depth))
        self.norm = LayerNorm(config.width)
        self.pred = nn.Linear(config.width, outputs)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def run(self, block: nn.Module, *inputs: Tensor | int | None) -> Tensor:
        return checkpoint(block, *inputs, use_reentrant=False) if self.grad_checkpointing else block(*inputs)


class SelfAttentionDecoder(Decoder):
    """The paper's decoder. Attention ignores order, so tokens stay shuffled: class, visible, then hidden."""

    def __init__(self, config: DecoderConfig, encoder_width: int, grid: Size, outputs: int) -> None:
        super().__init__(config, config.width, grid, outputs)
        self.embed = nn.Linear(encoder_width, config.width)

    def forward(self, encoded: list[Tensor], visible: Tensor, hidden: Tensor, grid: Size) -> Tensor:
        positions = table_for(self.pos_embed, self.grid, grid)
        known = self.embed(encoded[-1]) + positions[F.pad(visible + 1, (1, 0))]
        tokens = torch.cat([known, self.mask_token + positions[hidden + 1]], dim=1)
        *inner, last = self.blocks
        for block in inner:
            tokens = self.run(block, tokens)
        return self.pred(self.norm(self.run(last, tokens, None, known.shape[1])))


class CrossAttentionDecoder(Decoder):
    """Only the hidden patches are queries, and each block reads its own mixture of the encoder's blocks."""

    def __init__(self, config: DecoderConfig, encoder_width: int, encoder_depth: int, grid: Size, outputs: int) -> None:
        super().__init__(config, encoder_width, grid, outputs)
        self.mixture = nn.Parameter(torch.randn(config.depth, encoder_depth) * encoder_depth**-0.5)
        self.context_norms = nn.ModuleList(LayerNorm(encoder_width) for _ in range(config.depth))

    def forward(self, encoded: list[Tensor], visible: Tensor, hidden: Tensor, grid: Size) -> Tensor:
        contexts = (self.mixture @ torch.stack(encoded).flatten(1)).unflatten(1, encoded[0].shape)
        tokens = self.mask_token + table_for(self.pos_embed, self.grid, grid)[hidden + 1]
        for block, norm, context in zip(self.blocks, self.context_norms, contexts.unbind(), strict=True):
            tokens = self.run(block, tokens, norm(context.float()))
        return self.pred(self.norm(tokens))
