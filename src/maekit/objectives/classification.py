"""Supervised classification, with one label per image or several."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maekit.data.batch import Batch
from maekit.models.spec import Model, heads
from maekit.objectives.logits import training_logits
from maekit.objectives.objective import Objective


class LabelLoss(nn.Module):
    """Cross-entropy against class weights; binary for multi-label data. Rows without a label add nothing."""

    offset: Tensor
    prior: Tensor

    def __init__(self, multi_label: bool = False, smoothing: float = 0.0, class_shares: Tensor | None = None) -> None:
        """With `class_shares`, logit adjustment (Menon et al., 2021) takes the classes' sizes out of the scores."""
        super().__init__()
        self.multi_label = multi_label
        self.smoothing = smoothing
        offset = torch.zeros(())
        if class_shares is not None:
            shares = torch.where(class_shares > 0, class_shares, class_shares.max())  # no boost for an empty class
            offset = shares.logit(eps=1e-6) if multi_label else shares.log()
        self.register_buffer("offset", offset, persistent=False)
        self.register_buffer("prior", class_shares, persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.float() + self.offset
        labelled = targets.sum(dim=1) > 0
        # Smoothing goes towards the prior: an even share, once adjusted, would make rare classes win everywhere.
        even = 0.5 if self.multi_label else 1 / logits.shape[1]
        targets = targets * (1 - self.smoothing) + self.smoothing * (even if self.prior is None else self.prior)
        if self.multi_label:
            losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)
        else:
            losses = F.cross_entropy(logits, targets, reduction="none")
        return (losses * labelled).mean()


class Classification(Objective):
    """Trains the whole network on the labels."""

    def __init__(self, model: Model, label_loss: LabelLoss) -> None:
        super().__init__(model)
        self.label_loss = label_loss

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.label_loss(training_logits(self.network, batch.images), batch.targets)}


class LinearProbe(Objective):
    """Trains only a head on a frozen backbone, with batch norm before it as in the MAE paper.

    The norm is folded into the network's own head as training goes, so the network stays a plain timm model.
    """

    def __init__(self, model: Model, label_loss: LabelLoss) -> None:
        super().__init__(model)
        self.network.requires_grad_(False)
        self.label_loss = label_loss
        width = heads(self.network)[0].weight.shape[1]
        self.norm = nn.BatchNorm1d(width, affine=False, eps=1e-6)
        self.head = nn.Linear(width, self.network.num_classes)
        nn.init.trunc_normal_(self.head.weight, std=0.01)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        self.network.eval()
        features = self.network.forward_head(self.network.forward_features(batch.images), pre_logits=True)
        self.norm.train(self.training and len(batch) > 1)  # one image has no batch statistics
        self.norm.momentum = max(0.01, 1 / (batch.step + 1))  # a plain mean at first, so that short runs are right
        logits = self.head(self.norm(features.float()))
        self._fold()
        return {"loss": self.label_loss(logits, batch.targets)}

    def head_parameters(self) -> list[nn.Parameter]:
        return list(self.head.parameters())

    @torch.no_grad()
    def _fold(self) -> None:
        assert self.norm.running_var is not None and self.norm.running_mean is not None
        weight = self.head.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        bias = self.head.bias - (weight * self.norm.running_mean).sum(dim=1)
        for head in heads(self.network):  # a step that overflowed is skipped, and must leave no trace
            head.weight.copy_(torch.where(bias.isfinite().all(), weight.view_as(head.weight), head.weight))
            head.bias.copy_(torch.where(bias.isfinite().all(), bias, head.bias))
