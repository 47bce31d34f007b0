"""SimMIM (Xie et al., 2021): swap hidden patches for a token, run the whole Swin, predict pixels linearly."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maekit.common.errors import require
from maekit.data.batch import Batch
from maekit.models.spec import Model
from maekit.objectives.hog import hog_features, hog_width
from maekit.objectives.masking import MaskedObjective, gather, patchify


class PixelHead(nn.Module):
    """All that SimMIM adds to the encoder."""

    def __init__(self, embed_width: int, feature_width: int, pixels: int) -> None:
        super().__init__()
        self.mask_token = nn.Parameter(torch.randn(1, 1, 1, embed_width) * 0.02)
        self.pred = nn.Linear(feature_width, pixels)


class SimMIM(MaskedObjective):
    """Hides squares as large as one token of the last stage: 32 pixels in the standard Swins."""

    method = "simmim"
    decoder: PixelHead

    def __init__(self, model: Model, mask_ratio: float = 0.6, hog: float = 0.0) -> None:
        super().__init__(model)
        network = self.network
        self.mask_ratio = mask_ratio
        self.normalise_targets = False
        self.tokens_per_side = 2 ** (len(network.layers) - 1)  # first-stage tokens along one square
        side = network.patch_embed.patch_size[0] * self.tokens_per_side
        self.patch = (side, side)
        height, width = network.patch_embed.img_size
        require(
            height % side == 0 and width % side == 0,
            f"SimMIM hides {side}-pixel squares of this Swin, which do not divide the image size {height} x {width}. "
            f"Use an --image_size that is a multiple of {side}.",
        )
        squares = (height // side) * (width // side)
        require(
            0 < self.visible_count(squares) < squares,
            f"--mask_ratio {mask_ratio} must leave some of the {squares} squares visible and hide others. "
            "Change it, or use a larger --image_size.",
        )
        channels = self.spec.preprocessing.channels
        self.decoder = PixelHead(network.embed_dim, network.num_features, side * side * channels)
        self.hog_share = hog
        if hog:  # outside the decoder, as a saved model has no use for it
            count = 4 if side % 4 == 0 and side >= 16 else 2 - side % 2
            self.cells = (count, count)
            self.hog_head = nn.Linear(network.num_features, hog_width(self.patch, channels, self.cells))

    @classmethod
    def from_spec(cls, model: Model, mask_ratio: float) -> Self:
        return cls(model, mask_ratio)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        patches = patchify(batch.images, self.patch)  # (B, squares, pixels)
        visible, hidden = self.draw_mask(batch, patches.shape[1])
        features = self.encode(batch.images, patches, visible, hidden)
        pixel_loss = F.l1_loss(self.decoder.pred(features).float(), self.targets(patches, hidden))
        if not self.hog_share:
            return {"loss": pixel_loss}
        gradients = gather(hog_features(batch.images, self.patch, self.cells), hidden)
        hog_loss = F.mse_loss(self.hog_head(features).float(), gradients)
        return {"loss": pixel_loss.lerp(hog_loss, self.hog_share), "pixel_loss": pixel_loss, "hog_loss": hog_loss}

    def visible_count(self, patch_count: int) -> int:
        return patch_count - math.ceil(patch_count * self.mask_ratio)

    def predict(self, images: Tensor, patches: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        return self.decoder.pred(self.encode(images, patches, visible, hidden))

    def encode(self, images: Tensor, patches: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """The last stage's (B, hidden, D) tokens."""
        swin = self.network
        tokens = swin.patch_embed(images)  # (B, h, w, D)
        shown = torch.zeros_like(patches[..., 0], dtype=torch.bool).scatter(1, visible, True)
        shown = shown.unflatten(1, (images.shape[2] // self.patch[0], -1))
        shown = shown.repeat_interleave(self.tokens_per_side, 1).repeat_interleave(self.tokens_per_side, 2)
        features = swin.layers(torch.where(shown[..., None], tokens, self.decoder.mask_token))
        return swin.norm(gather(features.flatten(1, 2), hidden))
