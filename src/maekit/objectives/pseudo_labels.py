"""Self-training (after Semi-ViT, Cai et al., 2022): a moving average of the network labels the unlabelled images."""

import torch
from accelerate.utils import reduce
from torch import Tensor

from maekit.models.spec import Model
from maekit.objectives.classification import Classification, LabelLoss

_BINS = 64
_MEMORY = 0.98  # of the counts, at each step
_LEFT_OUT = 0.25  # of the images that are given to a class


class PseudoLabelled(Classification):
    """Only the surest images of each class get their guess as a label.

    A threshold for each class keeps a common class from drowning a rare one. Images of no class get low scores, and
    so are mostly left out.
    """

    counts: Tensor  # (classes, bins): how many recent guesses had each score
    new_counts: Tensor  # this process's, in this step

    def __init__(self, model: Model, label_loss: LabelLoss) -> None:
        super().__init__(model, label_loss)
        self.register_buffer("counts", torch.zeros(len(model.spec.classes), _BINS))
        self.register_buffer("new_counts", torch.zeros_like(self.counts), persistent=False)

    def pseudo_labels(self, logits: Tensor) -> Tensor:
        """One-hot rows, and zeros for the unsure. Thresholds come from earlier steps, so processes agree."""
        classes = logits.shape[1]
        scores, guesses = logits.softmax(dim=1).max(dim=1)
        bins = (scores.nan_to_num() * _BINS).long().clamp_max(_BINS - 1)
        self.new_counts.view(-1).scatter_add_(0, guesses * _BINS + bins, torch.ones_like(scores))
        up_to = self.counts.cumsum(dim=1)
        lowest_bins = (up_to < _LEFT_OUT * up_to[:, -1:]).sum(dim=1)
        is_sure = (bins >= lowest_bins[guesses]) & (scores > (1 + 1 / classes) / 2)
        return torch.zeros_like(logits).scatter(1, guesses[:, None], is_sure[:, None].to(logits.dtype))

    def end_step(self) -> None:
        self.counts.mul_(_MEMORY).add_(reduce(self.new_counts, "sum"))
        self.new_counts.zero_()
