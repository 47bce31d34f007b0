"""Supervised classification, with one label per image or several."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maekit.batch import Batch
from maekit.objectives.shortcut import skip_unread_tokens


class LabelLoss(nn.Module):
    """Cross-entropy against class weights; binary for multi-label data. Rows without a label add nothing."""

    offset: Tensor

    def __init__(self, multi_label: bool = False, smoothing: float = 0.0, class_shares: Tensor | None = None) -> None:
        super().__init__()
        self.multi_label, self.smoothing = multi_label, smoothing
        # Logit adjustment (Menon et al., 2021): the prior is added in training, so the model learns to do without.
        offset = torch.zeros(())
        if class_shares is not None:
            offset = class_shares.logit(eps=1e-6) if multi_label else class_shares.clamp_min(1e-6).log()
        self.register_buffer("offset", offset, persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits, labelled = logits.float() + self.offset, targets.sum(dim=1) > 0
        if self.multi_label:
            smoothed = targets * (1 - self.smoothing) + self.smoothing / 2
            losses = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").mean(dim=1)
        else:
            losses = F.cross_entropy(logits, targets, label_smoothing=self.smoothing, reduction="none")
        return (losses * labelled).mean()


class Classification(nn.Module):
    def __init__(self, network: Any, label_loss: LabelLoss) -> None:
        super().__init__()
        self.network, self.label_loss = network, label_loss
        skip_unread_tokens(network)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.label_loss(self.network(batch.images), batch.targets)}


class LinearProbe(nn.Module):
    """Trains only a head on a frozen backbone, with batch norm before it as in the MAE paper.

    The norm is folded into the network's own head as training goes, so the network stays a plain timm model.
    """

    def __init__(self, network: Any, label_loss: LabelLoss) -> None:
        super().__init__()
        self.network, self.label_loss = network.requires_grad_(False), label_loss
        width = self._heads()[0].weight.shape[1]
        self.norm = nn.BatchNorm1d(width, affine=False, eps=1e-6)
        self.head = nn.Linear(width, network.num_classes)
        nn.init.trunc_normal_(self.head.weight, std=0.01)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        self.network.eval()
        features = self.network.forward_head(self.network.forward_features(batch.images), pre_logits=True)
        self.norm.train(self.training and len(batch) > 1)  # one image has no batch statistics
        self.norm.momentum = max(0.01, 1 / (batch.step + 1))  # a plain mean at first, so that short runs are right
        logits = self.head(self.norm(features.float()))
        self._fold()
        return {"loss": self.label_loss(logits, batch.targets)}

    def _heads(self) -> tuple[Any, ...]:
        heads = self.network.get_classifier()
        return heads if isinstance(heads, tuple) else (heads,)

    @torch.no_grad()
    def _fold(self) -> None:
        assert self.norm.running_var is not None and self.norm.running_mean is not None
        weight = self.head.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        for head in self._heads():
            head.weight.copy_(weight.view_as(head.weight))
            head.bias.copy_(self.head.bias - (weight * self.norm.running_mean).sum(dim=1))
