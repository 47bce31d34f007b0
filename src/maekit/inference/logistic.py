"""Logistic regression on standardised features, with the loss and penalty of scikit-learn's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.inference.features import SCORES_AT_ONCE, Features
from maekit.inference.scores import Scores, losses, probabilities
from maekit.models.spec import heads

MAX_ITERATIONS = 1000
_HISTORY_VALUES = 2**24  # what L-BFGS may keep of its past steps
_CONVERGED = 1e-6  # a fall in the loss
_DAMPING = 10  # stops the stretching where the penalty, not the data, sets the curvature
_BIAS_PENALTY = 1e-3  # keeps the bias of a class without images finite


@dataclass(frozen=True)
class LinearHead:
    """It reads features as the model gives them."""

    weight: Tensor
    bias: Tensor
    converged: bool = True

    @classmethod
    def of(cls, network: Any) -> Self:
        """For a network with one head."""
        head = heads(network)[0]
        return cls(head.weight.detach().flatten(1), head.bias.detach())

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.linear(vectors, self.weight, self.bias)

    def on_host(self) -> Self:
        return replace(self, weight=self.weight.cpu(), bias=self.bias.cpu())

    def scores(self, features: Features) -> Iterator[Scores]:
        for chunk in features.chunks():
            for rows in torch.arange(len(chunk.vectors)).split(max(1, SCORES_AT_ONCE // len(self.bias))):
                yield Scores(self(chunk.vectors[rows]), chunk.targets[rows], chunk.positions[rows])

    @torch.no_grad()
    def put_into(self, network: Any) -> None:
        for head in heads(network):
            head.weight.copy_(self.weight.view_as(head.weight))
            head.bias.copy_(self.bias)


class LogisticRegression:
    """Features are strongly correlated. Along whitened axes, L-BFGS finds the same optimum in far fewer steps."""

    def __init__(self, features: Features, multi_label: bool) -> None:
        self.features = features
        self.multi_label = multi_label
        self.mean, self.scale = standardisation(features)
        self.variances, self.axes = self._principal_axes()
        self._weight = self.mean.new_zeros(features.class_count, len(self.variances))  # along those axes
        self._bias = self.mean.new_zeros(features.class_count)

    def fit(self, l2: float) -> LinearHead:
        """`l2` is 1 / C. Each fit starts where the one before it ended."""
        count, classes = len(self.features), self.features.class_count
        stretch = (self.variances + _DAMPING * classes * l2 / count).rsqrt()
        whitened, bias = self._weight / stretch, self._bias
        optimiser = torch.optim.LBFGS(
            [whitened, bias],
            max_iter=MAX_ITERATIONS,
            max_eval=2 * MAX_ITERATIONS,
            tolerance_change=_CONVERGED,
            history_size=max(3, min(10, _HISTORY_VALUES // whitened.numel())),
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            along_axes = whitened * stretch
            loss, weight_gradient, bias_gradient = self._loss(along_axes @ self.axes.T * self.scale, bias)
            whitened.grad = ((weight_gradient * self.scale) @ self.axes + l2 * along_axes) * stretch / count
            bias.grad = (bias_gradient + _BIAS_PENALTY * bias) / count
            return (loss + l2 / 2 * along_axes.square().sum() + _BIAS_PENALTY / 2 * bias.square().sum()) / count

        optimiser.step(objective)
        self._weight = whitened * stretch
        weight = self._weight @ self.axes.T * self.scale
        return LinearHead(weight, bias - weight @ self.mean, optimiser.state[whitened]["n_iter"] < MAX_ITERATIONS)

    def _loss(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Summed over the images, with its gradients. The weight reads centred features."""
        loss, weight_gradient, bias_gradient = bias.new_zeros(()), torch.zeros_like(weight), torch.zeros_like(bias)
        for chunk in self.features.chunks():
            centred, targets = chunk.vectors - self.mean, chunk.targets.float()
            logits = F.linear(centred, weight, bias)
            errors = probabilities(logits, self.multi_label) - targets
            loss += losses(logits, targets, self.multi_label).sum() * (len(bias) if self.multi_label else 1)
            weight_gradient.addmm_(errors.T, centred)
            bias_gradient += errors.sum(dim=0)
        return loss, weight_gradient, bias_gradient

    def _principal_axes(self) -> tuple[Tensor, Tensor]:
        """Variances, and axes as columns. The optimum lies in the span of the images, so few images need few axes."""
        count = len(self.features)
        parts = ((chunk.vectors - self.mean) * self.scale for chunk in self.features.chunks())
        if count < self.features.width:
            _, singular_values, axes = torch.linalg.svd(torch.cat(list(parts)), full_matrices=False)
            return singular_values.square() / count, axes.T
        variances, axes = torch.linalg.eigh(sum(part.T @ part for part in parts) / count)
        return variances.clamp_min(0), axes


def standardisation(features: Features) -> tuple[Tensor, Tensor]:
    """Each feature's mean, and one over its deviation. A constant feature is left out."""
    mean = torch.stack([chunk.vectors.sum(dim=0) for chunk in features.chunks()]).sum(dim=0) / len(features)
    squares = torch.stack([(chunk.vectors - mean).square().sum(dim=0) for chunk in features.chunks()]).sum(dim=0)
    deviation = (squares / len(features)).sqrt()
    return mean, torch.where(deviation > 1e-5 * mean.abs() + 1e-8, 1 / deviation, 0)
