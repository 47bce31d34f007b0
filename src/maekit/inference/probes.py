"""Classifiers on frozen features: logistic regression and nearest neighbours. The features stay on disk."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.common.console import track
from maekit.common.errors import require
from maekit.data.sources.source import Source
from maekit.inference.predictor import Pooling, Predictor

_CHUNK = 4096
_SCORES_AT_ONCE = 2**22
_HISTORY_VALUES = 2**24  # what L-BFGS may keep of its past steps
_KNN_TEMPERATURE = 0.07
_LBFGS_ROUNDS, _LBFGS_STEPS = 10, 20
_CONVERGED = 1e-5  # a fall in the loss
_DAMPING = 10  # stops the stretching where the penalty, not the data, sets the curvature


@dataclass(frozen=True)
class Features:
    vectors: np.ndarray  # (images, width), mapped from a file
    labels: Tensor

    def chunks(self, classes: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """With fewer rows where each needs a score for many classes."""
        size = max(1, min(_CHUNK, _SCORES_AT_ONCE // classes))
        for start in range(0, len(self.labels), size):
            rows = slice(start, start + size)
            yield torch.from_numpy(self.vectors[rows]).to(self.labels.device), self.labels[rows]


def extract_features(
    predictor: Predictor, source: Source, ids: Mapping[str, int], pool: Pooling, file: Path
) -> Features:
    labels = []
    with file.open("wb") as stored:
        for batch in predictor.batches(source, f"{file.name} features", ids):
            pooled = predictor.pooled(batch.images, pool).cpu().numpy()
            require(np.isfinite(pooled).all(), "The model's features are not finite. Try --precision fp32.")
            stored.write(pooled.tobytes())
            labels += batch.targets.to(torch.uint8).argmax(dim=1).tolist()
    vectors = np.memmap(file, np.float32, "r+").reshape(len(labels), -1)
    return Features(vectors, torch.tensor(labels, device=predictor.runtime.device))


def linear_predictions(known: Features, unknown: Features, class_count: int, l2: float) -> Tensor:
    count = len(known.labels)
    mean = torch.stack([vectors.sum(0) for vectors, _ in known.chunks()]).sum(0) / count
    covariance = torch.zeros(len(mean), len(mean), device=mean.device)
    for vectors, _ in known.chunks():
        centred = vectors - mean
        covariance.addmm_(centred.T, centred, alpha=1 / count)
    scale = (covariance.diagonal() + 1e-12).rsqrt()
    # Features are strongly correlated. Along whitened axes, L-BFGS finds the same optimum in far fewer steps.
    variances, axes = torch.linalg.eigh(covariance * scale * scale[:, None])
    stretch = (variances.clamp_min(0) + _DAMPING * class_count * l2 / count).rsqrt()
    weight = mean.new_zeros(class_count, len(mean), requires_grad=True)  # along those axes
    bias = mean.new_zeros(class_count, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias],
        max_iter=_LBFGS_STEPS,
        tolerance_change=_CONVERGED,
        history_size=max(3, min(20, _HISTORY_VALUES // weight.numel())),
        line_search_fn="strong_wolfe",
    )

    def logits(vectors: Tensor, plain_weight: Tensor) -> Tensor:
        return F.linear((vectors - mean) * scale, plain_weight, bias)

    def objective() -> Tensor:
        optimiser.zero_grad()
        mapped = (weight * stretch) @ axes.T
        plain_weight = mapped.detach().requires_grad_()  # so that the chunks' gradients are mapped back only once
        total = l2 / 2 * plain_weight.square().sum() / count
        total.backward()
        for vectors, labels in known.chunks(class_count):
            loss = F.cross_entropy(logits(vectors, plain_weight), labels, reduction="sum") / count
            loss.backward()
            total = total.detach() + loss.detach()
        mapped.backward(plain_weight.grad)
        return total

    loss = math.inf
    for _ in track(range(_LBFGS_ROUNDS), "linear probe", _LBFGS_ROUNDS):
        before, loss = loss, float(optimiser.step(objective))
        if before - loss < _CONVERGED:
            break
    with torch.no_grad():
        fitted = (weight * stretch) @ axes.T
        found = [
            best for vectors, _ in unknown.chunks(class_count) for best in logits(vectors, fitted).argmax(1).tolist()
        ]
    return unknown.labels.new_tensor(found)


def knn_predictions(known: Features, unknown: Features, class_count: int, neighbours: int) -> Tensor:
    """Votes weighted by cosine similarity (Wu et al., 2018)."""
    predictions = []
    for queries, _ in unknown.chunks(class_count):
        queries = F.normalize(queries)
        nearest, voters = queries[:, :0], known.labels.new_empty(len(queries), 0)
        for vectors, labels in known.chunks():
            similarity, places = (queries @ F.normalize(vectors).T).topk(min(neighbours, len(labels)))
            candidates = torch.cat([nearest, similarity], dim=1)
            nearest, kept = candidates.topk(min(neighbours, candidates.shape[1]))
            voters = torch.cat([voters, labels[places]], dim=1).gather(1, kept)
        votes = queries.new_zeros(len(queries), class_count).scatter_add(1, voters, (nearest / _KNN_TEMPERATURE).exp())
        predictions += votes.argmax(dim=1).tolist()
    return unknown.labels.new_tensor(predictions)
