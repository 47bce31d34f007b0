"""Masked autoencoder (He et al., 2021): mask, encode what is visible, decode what is hidden, compare pixels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from maekit.common.errors import require
from maekit.data.batch import Batch, Size
from maekit.objectives.mae.decoders import CrossAttentionDecoder, DecoderConfig, SelfAttentionDecoder
from maekit.objectives.mae.hog import hog_features, hog_width
from maekit.objectives.mae.positions import sincos_table, table_for
from maekit.objectives.masking import MaskedObjective, patchify, pick


class MaskedAutoencoder(MaskedObjective):
    def __init__(
        self,
        network: Any,
        decoder: DecoderConfig,
        mask_ratio: float = 0.75,
        normalise_targets: bool = True,
        predict_ratio: float | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.mask_ratio, self.predict_ratio, self.normalise_targets = mask_ratio, predict_ratio, normalise_targets
        self.patch, self.grid = network.patch_embed.patch_size, network.patch_embed.grid_size
        patch_count, pixels = self.grid[0] * self.grid[1], self.patch[0] * self.patch[1] * 3
        require(
            0 < int(patch_count * (1 - mask_ratio)) < patch_count,
            f"--mask_ratio {mask_ratio} must leave some of the {patch_count} patches visible and hide others. "
            "Change it, or use a smaller --patch_size.",
        )
        self.hog, outputs = decoder.hog, pixels + (hog_width(self.patch) if decoder.hog else 0)
        if decoder.kind == "cross":
            self.decoder = CrossAttentionDecoder(decoder, network.embed_dim, len(network.blocks), self.grid, outputs)
        else:
            self.decoder = SelfAttentionDecoder(decoder, network.embed_dim, self.grid, outputs)
        network.pos_embed.requires_grad_(False)
        initialise_linear_layers(self.decoder)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        patches = patchify(batch.images, self.patch)  # (B, L, pixels)
        visible, wanted = self.draw_mask(batch, patches.shape[1])
        if self.predict_ratio is not None:
            wanted = wanted[:, : max(1, int(patches.shape[1] * self.predict_ratio))]
        decoded, pixels = self.decode(batch.images, patches, visible, wanted).float(), patches.shape[2]
        loss = F.mse_loss(decoded[..., :pixels], self.targets(patches, wanted))
        if not self.hog:
            return {"loss": loss}
        hog_loss = F.mse_loss(decoded[..., pixels:], pick(hog_features(batch.images, self.patch), wanted))
        return {"loss": loss.lerp(hog_loss, self.hog), "pixel_loss": loss, "hog_loss": hog_loss}

    def visible_count(self, patch_count: int) -> int:
        return max(1, int(patch_count * (1 - self.mask_ratio)))

    def predict(self, images: Tensor, patches: Tensor, visible: Tensor, wanted: Tensor) -> Tensor:
        return self.decode(images, patches, visible, wanted)[..., : patches.shape[2]]

    def decode(self, images: Tensor, patches: Tensor, visible: Tensor, wanted: Tensor) -> Tensor:
        """For each wanted patch, its pixels and then any oriented gradients."""
        grid = (images.shape[2] // self.patch[0], images.shape[3] // self.patch[1])
        return self.decoder(self.encode(patches, visible, grid), visible, wanted, grid)

    def encode(self, patches: Tensor, visible: Tensor, grid: Size) -> list[Tensor]:
        """Each block's (B, 1 + visible, D) output; the last one has passed the final norm."""
        vit, projection = self.network, self.network.patch_embed.proj
        positions = table_for(vit.pos_embed, self.grid, grid)
        # The patch convolution as a matrix, so that hidden patches are never embedded.
        embedded = F.linear(pick(patches, visible), projection.weight.permute(0, 2, 3, 1).flatten(1), projection.bias)
        class_token = (vit.cls_token + positions[0]).expand(len(patches), -1, -1)
        tokens = torch.cat([class_token, embedded + positions[visible + 1]], dim=1)
        outputs = []
        for block in vit.blocks:
            tokens = checkpoint(block, tokens, use_reentrant=False) if vit.grad_checkpointing else block(tokens)
            outputs.append(tokens)
        return [*outputs[:-1], vit.norm(tokens)]


@torch.no_grad()
def initialise_encoder(vit: Any) -> None:
    """The paper's starting weights, for an encoder that has none."""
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
