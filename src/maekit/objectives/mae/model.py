"""Masked autoencoder (He et al., 2021): mask, encode what is visible, decode what is hidden, compare pixels."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from maekit.common.errors import require
from maekit.data.batch import Batch
from maekit.data.images.geometry import Size
from maekit.models.spec import Model
from maekit.objectives.hog import hog_features, hog_width
from maekit.objectives.mae.decoders import CrossAttentionDecoder, DecoderConfig, SelfAttentionDecoder
from maekit.objectives.mae.initialise import initialise_linear_layers
from maekit.objectives.mae.positions import table_for
from maekit.objectives.masking import MaskedObjective, gather, patchify


class MaskedAutoencoder(MaskedObjective):
    """A ViT encodes the visible patches, and a small decoder predicts the hidden ones."""

    method = "mae"

    def __init__(
        self,
        model: Model,
        decoder: DecoderConfig,
        mask_ratio: float = 0.75,
        normalise_targets: bool = True,
        predict_ratio: float | None = None,
    ) -> None:
        super().__init__(model)
        vit = self.network
        vit.pos_embed.requires_grad_(False)
        self.mask_ratio = mask_ratio
        self.predict_ratio = predict_ratio
        self.normalise_targets = normalise_targets
        self.hog_share = decoder.hog
        self.patch = vit.patch_embed.patch_size
        self.grid = vit.patch_embed.grid_size
        patch_count = self.grid[0] * self.grid[1]
        require(
            0 < int(patch_count * (1 - mask_ratio)) < patch_count,
            f"--mask_ratio {mask_ratio} must leave some of the {patch_count} patches visible and hide others. "
            "Change it, or use a smaller --patch_size.",
        )

        channels = self.spec.preprocessing.channels
        outputs = self.patch[0] * self.patch[1] * channels + (hog_width(self.patch, channels) if decoder.hog else 0)
        if decoder.kind == "cross":
            self.decoder = CrossAttentionDecoder(decoder, vit.embed_dim, len(vit.blocks), self.grid, outputs)
        else:
            self.decoder = SelfAttentionDecoder(decoder, vit.embed_dim, self.grid, outputs)
        initialise_linear_layers(self.decoder)

    @classmethod
    def from_spec(cls, model: Model, mask_ratio: float) -> Self:
        settings = model.spec.pretraining
        assert settings is not None
        return cls(model, DecoderConfig(**settings["decoder"]), mask_ratio, settings["norm_pix_loss"])

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.losses_and_tokens(batch)[0]

    def losses_and_tokens(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """The tokens are the encoder's (B, 1 + visible, D) output."""
        patches, grid = patchify(batch.images, self.patch), self.grid_of(batch.images)  # (B, L, pixels)
        _, patch_count, pixels = patches.shape
        visible, hidden = self.draw_mask(batch, patch_count)
        if self.predict_ratio is not None:
            hidden = hidden[:, : max(1, int(patch_count * self.predict_ratio))]

        encoded = self.encode(patches, visible, grid)
        decoded = self.decoder(encoded, visible, hidden, grid).float()  # each patch's pixels, then any gradients
        pixel_loss = F.mse_loss(decoded[..., :pixels], self.targets(patches, hidden))
        if not self.hog_share:
            return {"loss": pixel_loss}, encoded[-1]
        hog_loss = F.mse_loss(decoded[..., pixels:], gather(hog_features(batch.images, self.patch), hidden))
        loss = pixel_loss.lerp(hog_loss, self.hog_share)
        return {"loss": loss, "pixel_loss": pixel_loss, "hog_loss": hog_loss}, encoded[-1]

    def grid_of(self, images: Tensor) -> Size:
        return images.shape[2] // self.patch[0], images.shape[3] // self.patch[1]

    def visible_count(self, patch_count: int) -> int:
        return max(1, int(patch_count * (1 - self.mask_ratio)))

    def predict(self, images: Tensor, patches: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        grid = self.grid_of(images)
        return self.decoder(self.encode(patches, visible, grid), visible, hidden, grid)[..., : patches.shape[2]]

    def encode(self, patches: Tensor, visible: Tensor, grid: Size) -> list[Tensor]:
        """Each block's (B, 1 + visible, D) output; the last one has passed the final norm."""
        vit = self.network
        positions = table_for(vit.pos_embed, self.grid, grid)
        # The patch convolution as a matrix, so that hidden patches are never embedded.
        weight = vit.patch_embed.proj.weight.permute(0, 2, 3, 1).flatten(1)
        embedded = F.linear(gather(patches, visible), weight, vit.patch_embed.proj.bias)
        class_token = (vit.cls_token + positions[0]).expand(len(patches), -1, -1)
        tokens = torch.cat([class_token, embedded + positions[visible + 1]], dim=1)
        outputs = []
        for block in vit.blocks:
            tokens = checkpoint(block, tokens, use_reentrant=False) if vit.grad_checkpointing else block(tokens)
            outputs.append(tokens)
        return [*outputs[:-1], vit.norm(tokens)]
