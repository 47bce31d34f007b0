"""Classifiers on frozen features: a linear one whose penalty is cross-validated, and nearest neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from maekit.common.console import say, track
from maekit.data.sources.holdout import assign_folds
from maekit.data.sources.source import Source
from maekit.inference.calibration import calibrated_loss
from maekit.inference.features import Features
from maekit.inference.logistic import MAX_ITERATIONS, LinearHead, LogisticRegression
from maekit.inference.scores import Scores

_PENALTIES = tuple(float(f"{10 ** (power / 2):.1g}") for power in range(6, -5, -1))  # 1000 down to 0.01
_UNTUNED_PENALTY = 1.0
_SMALLEST_GAIN = 0.01  # of the loss, for which a weaker penalty is taken
_ENOUGH_SCORED, _MOST_LOGITS = 1000, 2**22
_KNN_TEMPERATURE = 0.07


@dataclass(frozen=True)
class Probe:
    head: LinearHead  # fitted to all the images
    l2: float
    held_out: Scores | None  # each fold's, under the penalty that the other folds chose. None if there was no fold


def probe_folds(source: Source, learnt_before: np.ndarray) -> np.ndarray:
    """With few labels, leaving out as much as a fifth would understate the score."""
    return assign_folds(source, 10 if source.count <= 300 else 5, learnt_before)


def fit_probe(features: Features, folds: np.ndarray, multi_label: bool, l2: float | None = None) -> Probe:
    """`folds` has each image's fold, or -1 for one that is never held out."""
    splits = list(fold_splits(features, folds))
    fits = [LogisticRegression(known, multi_label) for known, _ in splits]
    tried: dict[float, list[Scores]] = {}
    penalties = [l2] if l2 else track(_PENALTIES, "cross-validation", len(_PENALTIES))
    for penalty in penalties if splits else []:
        heads = [fit.fit(penalty) for fit in fits]
        tried[penalty] = [Scores.joined(list(head.scores(held))) for head, (_, held) in zip(heads, splits, strict=True)]
        if _best(tried, multi_label) not in list(tried)[-2:]:
            break
    held_out = None
    if splits:
        l2 = _best(tried, multi_label)
        held_out = Scores.joined([tried[_best(tried, multi_label, fold)][fold] for fold in range(len(splits))])
    l2 = l2 or _UNTUNED_PENALTY
    head = LogisticRegression(features, multi_label).fit(l2)
    if not head.converged:
        say(f"The linear probe did not converge in {MAX_ITERATIONS:,} iterations. A larger --l2 converges sooner.")
    return Probe(head, l2, held_out)


def fold_splits(features: Features, folds: np.ndarray) -> Iterator[tuple[Features, Features]]:
    """Images to fit and to score, for as many folds as give enough to judge by."""
    room = max(1, _MOST_LOGITS // features.class_count)
    scored = 0
    for fold in range(folds.max() + 1):
        chosen = folds == fold
        chosen[np.random.default_rng(0).permutation(np.flatnonzero(chosen))[room - scored :]] = False
        known, held = features.select(folds != fold), features.select(chosen)
        if len(known) and len(held):
            yield known, held
        scored += len(held)
        if scored >= min(_ENOUGH_SCORED, room):
            return


def _best(tried: dict[float, list[Scores]], multi_label: bool, without: int | None = None) -> float:
    """By the loss once calibrated, which is steadier than accuracy, and does not punish a strong penalty's caution."""
    best, lowest = next(iter(tried)), np.inf
    for penalty, by_fold in tried.items():
        others = [scores for fold, scores in enumerate(by_fold) if fold != without]
        loss = calibrated_loss(Scores.joined(others or by_fold), multi_label)
        if loss < lowest * (1 - _SMALLEST_GAIN):
            best, lowest = penalty, loss
    return best


def knn_scores(known: Features, unknown: Features, neighbours: int) -> Iterator[Scores]:
    """Votes weighted by cosine similarity (Wu et al., 2018)."""
    for chunk in unknown.chunks():
        similarity, voters = nearest(chunk.vectors, known, neighbours)
        ballots = known.labels[voters.flatten().cpu().numpy()].tocoo()
        voter, label = (torch.from_numpy(ids).long().to(known.device) for ids in ballots.coords)
        weights = (similarity / _KNN_TEMPERATURE).softmax(dim=1).flatten()[voter]
        votes = chunk.vectors.new_zeros(len(chunk.vectors), known.class_count)
        votes.index_put_((voter // similarity.shape[1], label), weights, accumulate=True)
        yield Scores(votes.logit(eps=1e-7), chunk.targets, chunk.positions)


def nearest(queries: torch.Tensor, known: Features, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each query, the cosine similarities and positions of the closest images, closest first."""
    queries = F.normalize(queries)
    closest, positions = queries[:, :0], queries[:, :0].long()
    for chunk in known.chunks():
        similarity, places = (queries @ F.normalize(chunk.vectors).T).topk(min(count, len(chunk.vectors)))
        candidates = torch.cat([closest, similarity], dim=1)
        closest, kept = candidates.topk(min(count, candidates.shape[1]))
        positions = torch.cat([positions, chunk.positions.to(known.device)[places]], dim=1).gather(1, kept)
    return closest, positions
