"""What the trainer needs from the mathematics of a method."""

from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor, nn

from maekit.data.batch import Batch
from maekit.models.spec import Model, heads


class Objective(nn.Module, ABC):
    """A timm network, any layers that only training needs, and the loss."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.spec = model.spec
        self.network: Any = model.network  # the plain timm model that is saved
        self.frozen_norms: list[nn.Module] = []  # they keep their statistics

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self.frozen_norms:
            norm.eval()
        return self

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Means over the batch. `loss` is minimised, all are logged, and those that end in `loss` are plotted."""

    def head_parameters(self) -> list[nn.Parameter]:
        """What --optim.head_scale applies to."""
        return [parameter for head in heads(self.network) for parameter in head.parameters()]

    def extra_weights(self) -> dict[str, Tensor]:
        """What to save in the model folder beside the network, such as a decoder."""
        return {}

    def example_batch(self, count: int) -> Batch:
        """Blank images with all that `forward` reads, for measuring memory."""
        device = next(self.parameters()).device
        images = torch.zeros(count, *self.spec.input_shape, device=device)
        targets = torch.zeros(count, len(self.spec.classes), device=device)
        return Batch(images, targets, torch.arange(count))
