"""The `probe` stage: how well frozen features separate the classes. Features are computed once and kept on disk."""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.cli.command import Command
from maekit.common.console import show_table, track
from maekit.common.errors import require, require_positive
from maekit.common.files import cache_folder
from maekit.data.sources.discover import open_labelled
from maekit.data.sources.labels import class_ids
from maekit.data.sources.source import Source
from maekit.inference.predictor import InferenceConfig, Pooling, Predictor, start_alone
from maekit.models.load import load_model

_CHUNK = 4096
_KNN_TEMPERATURE = 0.07
_LBFGS_ROUNDS, _LBFGS_STEPS = 10, 20
_CONVERGED = 1e-5  # a fall in the loss
_DAMPING = 10  # stops the stretching where the penalty, not the data, sets the curvature


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(InferenceConfig):
    """Score a model's frozen features with a linear classifier and with nearest neighbours."""

    val: str | None = None
    """Images to score on. By default the source's validation split, or a tenth of each class."""
    pool: Pooling = "model"
    """`model` is what the model's own head would read, and `mean` averages the patch tokens."""
    neighbours: int = 20
    l2: float = 1.0
    """The linear probe's penalty: 1 / C of scikit-learn's logistic regression, on standardised features."""
    json: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "neighbours", "l2")


@dataclass(frozen=True)
class ProbeResult:
    count: int
    linear_top1: float
    knn_top1: float


@dataclass(frozen=True)
class Features:
    vectors: np.ndarray  # (images, width), mapped from a file
    labels: Tensor

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self.labels), _CHUNK):
            rows = slice(start, start + _CHUNK)
            yield torch.from_numpy(self.vectors[rows]).to(self.labels.device), self.labels[rows]


def run(config: ProbeConfig) -> ProbeResult:
    runtime = start_alone(config, "probe")
    train, val = open_labelled(config.data, config.val, config.source)
    require(val, f"{train.name} has too few images of each class to hold any out. Give --val.")
    assert val is not None
    require(
        not (train.label_counts.multi_label or val.label_counts.multi_label),
        "`maekit probe` needs one label per image.",
    )
    classes = list(train.label_counts.classes)
    ids = [class_ids(source, classes, {}) for source in (train, val)]
    predictor = Predictor(load_model(config.model), runtime, config.batch_size)
    with tempfile.TemporaryDirectory(dir=cache_folder("features")) as scratch:
        known = _extract(predictor, train, ids[0], config.pool, Path(scratch) / "train")
        unknown = _extract(predictor, val, ids[1], config.pool, Path(scratch) / "val")
        linear = linear_predictions(known, unknown, len(classes), config.l2)
        nearest = knn_predictions(known, unknown, len(classes), config.neighbours)
    count = len(unknown.labels)
    return ProbeResult(count, *(100 * int((ids == unknown.labels).sum()) / count for ids in (linear, nearest)))


def _extract(predictor: Predictor, source: Source, ids: Mapping[str, int], pool: Pooling, file: Path) -> Features:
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
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def logits(vectors: Tensor) -> Tensor:
        return F.linear((vectors - mean) * scale, (weight * stretch) @ axes.T, bias)

    def objective() -> Tensor:
        optimiser.zero_grad()
        total = l2 / 2 * (weight * stretch).square().sum() / count
        total.backward()
        for vectors, labels in known.chunks():
            loss = F.cross_entropy(logits(vectors), labels, reduction="sum") / count
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    loss = math.inf
    for _ in track(range(_LBFGS_ROUNDS), "linear probe", _LBFGS_ROUNDS):
        before, loss = loss, float(optimiser.step(objective))
        if before - loss < _CONVERGED:
            break
    return torch.cat([logits(vectors).argmax(dim=1) for vectors, _ in unknown.chunks()])


def knn_predictions(known: Features, unknown: Features, class_count: int, neighbours: int) -> Tensor:
    """Votes weighted by cosine similarity (Wu et al., 2018)."""
    predictions = []
    for queries, _ in unknown.chunks():
        queries = F.normalize(queries)
        nearest, voters = queries[:, :0], known.labels.new_empty(len(queries), 0)
        for vectors, labels in known.chunks():
            similarity, places = (queries @ F.normalize(vectors).T).topk(min(neighbours, len(labels)))
            candidates = torch.cat([nearest, similarity], dim=1)
            nearest, kept = candidates.topk(min(neighbours, candidates.shape[1]))
            voters = torch.cat([voters, labels[places]], dim=1).gather(1, kept)
        votes = queries.new_zeros(len(queries), class_count).scatter_add(1, voters, (nearest / _KNN_TEMPERATURE).exp())
        predictions.append(votes.argmax(dim=1))
    return torch.cat(predictions)


def show(config: ProbeConfig, result: ProbeResult) -> None:
    if config.json:
        print(json.dumps(asdict(result)))
    else:
        rows = [("linear", f"{result.linear_top1:.2f}", result.count), ("kNN", f"{result.knn_top1:.2f}", result.count)]
        show_table(["probe", "top1", "images"], rows)


probe = Command("probe", ProbeConfig, run, show)
