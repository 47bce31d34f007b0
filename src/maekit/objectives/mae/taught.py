"""A masked autoencoder that also predicts a frozen encoder's features, after Proteus (Zhang et al., 2024)."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maekit.data.batch import Batch
from maekit.objectives.mae.model import MaskedAutoencoder


class TaughtAutoencoder(MaskedAutoencoder):
    """From the visible patches of a crop, it predicts the teacher's features of the whole image."""

    def learn_from(self, width: int, share: float) -> None:
        """The layer that it adds is outside the decoder, so the saved model is a plain masked autoencoder."""
        self.feature_head = nn.Linear(self.network.embed_dim, width)
        self.feature_share = share

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.teacher_features is not None
        losses, tokens = self.losses_and_tokens(batch)
        pooled = torch.stack([tokens[:, 0], tokens[:, 1:].mean(dim=1)])  # a head may later read either
        feature_loss = F.mse_loss(self.feature_head(pooled).float(), batch.teacher_features.expand(2, -1, -1))
        return losses | {"loss": losses["loss"].lerp(feature_loss, self.feature_share), "feature_loss": feature_loss}

    def example_batch(self, count: int) -> Batch:
        batch = super().example_batch(count)
        return replace(batch, teacher_features=batch.images.new_zeros(count, self.feature_head.out_features))
