"""Which images deserve a person's time: ones to label, ones whose label looks wrong, and copies across splits."""

import heapq
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.inference.features import Features
from maekit.inference.frozen import FrozenClassifier
from maekit.inference.logistic import LogisticRegression
from maekit.inference.probes import nearest
from maekit.inference.scores import probabilities

_MOST_CLUSTERED = 20_000
_CANDIDATES = 10  # uncertain images for each that is chosen
_NEIGHBOURS = 8
_THUMBNAIL, _ALIKE = 16, 0.8  # pixels, and the correlation of two copies' thumbnails
_DUPLICATE = 0.55  # the distance to the closest image, as a share of that to the eighth closest


@dataclass(frozen=True)
class Pick:
    position: int
    score: float
    other: int = -1  # the model's class id, or a duplicate's position in the other split


def typical_images(pool: Features, count: int) -> list[Pick]:
    """The centres of clusters. A score is the share of the images that its cluster holds."""
    positions = np.sort(np.random.default_rng(0).permutation(pool.positions)[: max(_MOST_CLUSTERED, count)])
    rows, shares = _cluster_centres(pool.vectors(positions), count)
    picks = [Pick(int(positions[row]), share) for row, share in zip(rows, shares, strict=True)]
    return sorted(picks, key=lambda pick: -pick.score)


def uncertain_images(pool: Features, classifier: FrozenClassifier, count: int) -> list[Pick]:
    """Of the images between two classes, ones that differ from each other. A score is that of the likeliest class."""
    margins, best, ids = np.empty((3, len(pool)), np.float32)
    done = 0
    for scores in classifier.head.scores(pool):
        rows = slice(done, done := done + len(scores))
        chances = probabilities(scores.logits, classifier.spec.multi_label).cpu()
        top = chances.topk(2)
        best[rows], ids[rows] = top.values[:, 0], top.indices[:, 0]
        margins[rows] = (
            (chances - 0.5).abs().amin(dim=1) if classifier.spec.multi_label else top.values.diff().abs()[:, 0]
        )
    candidates = np.sort(np.argsort(margins, kind="stable")[: _CANDIDATES * count])
    chosen = candidates[_cluster_centres(pool.vectors(pool.positions[candidates]), count)[0]]
    return [Pick(int(pool.positions[i]), float(best[i]), int(ids[i])) for i in chosen[np.argsort(margins[chosen])]]


def doubtful_labels(classifier: FrozenClassifier, count: int) -> list[Pick]:
    """Images that a probe of the other folds gives to another class. A score is that of the present label."""
    features, folds, multi_label = classifier.features, classifier.folds, classifier.spec.multi_label
    picks: list[Pick] = []
    for fold in np.unique(folds[folds >= 0]):
        head = LogisticRegression(features.select(folds != fold), multi_label).fit(classifier.l2)
        for scores in head.scores(features.select(folds == fold)):
            chances = probabilities(classifier.scale * scores.logits, multi_label)
            if multi_label:
                of_label, other = torch.where(scores.targets, chances, 1 - chances).min(dim=1)
                disputed = of_label < 0.5
            else:
                of_label, other = (chances * scores.targets).sum(dim=1), chances.argmax(dim=1)
                disputed = of_label < chances.amax(dim=1)
            found = (values.cpu()[disputed.cpu()].tolist() for values in (scores.positions, of_label, other))
            picks = heapq.nsmallest(count, [*picks, *map(Pick, *found)], key=lambda pick: pick.score)
    return picks


def duplicates(features: Features, others: Features, count: int) -> list[Pick]:
    """Images far closer to one of the others than to any more, which is telling if the others are many.

    A score is the cosine similarity.
    """
    picks: list[Pick] = []
    for chunk in features.chunks():
        similarity, positions = nearest(chunk.vectors, others, _NEIGHBOURS)
        distances = (1 - similarity).clamp_min(0).sqrt()
        is_copy = (distances[:, 0] < _DUPLICATE * distances[:, -1]) | (distances[:, 0] < 1e-3)
        found = (
            values.cpu()[is_copy.cpu()].tolist() for values in (chunk.positions, similarity[:, 0], positions[:, 0])
        )
        picks = heapq.nlargest(count, [*picks, *map(Pick, *found)], key=lambda pick: pick.score)
    return picks


def look_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two (C, H, W) images agree in their pixels, either way round. Features alone match any two of a kind."""
    one, other = (F.adaptive_avg_pool2d(image.mean(dim=0, keepdim=True), _THUMBNAIL) for image in (first, second))
    correlations = torch.corrcoef(torch.stack([one, other, other.flip(2)]).flatten(1))[0, 1:]
    return torch.equal(first, second) or bool(correlations.max() > _ALIKE)


def _cluster_centres(vectors: Tensor, count: int) -> tuple[list[int], list[float]]:
    """The row nearest to each of the k-means, and its cluster's share of the rows. Copies give fewer than `count`."""
    from sklearn.cluster import KMeans  # slow to import

    points = F.normalize(vectors).cpu().numpy()
    means = KMeans(min(count, len(np.unique(points, axis=0))), random_state=0).fit(points)
    distances = np.linalg.norm(points - means.cluster_centers_[means.labels_], axis=1)
    by_distance = np.argsort(distances, kind="stable")
    _, firsts, sizes = np.unique(means.labels_[by_distance], return_index=True, return_counts=True)
    return by_distance[firsts].tolist(), (sizes / len(points)).tolist()
