"""A linear probe that also learns from unlabelled images, as those with similar features mostly share a class.

The probe scores them, each score is blended with its neighbours' (Zhou et al., 2004), and the surest become labels.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from maekit.common.errors import require
from maekit.inference.calibration import calibrated_loss
from maekit.inference.features import Features
from maekit.inference.logistic import LinearHead, LogisticRegression
from maekit.inference.probes import Probe, fold_splits
from maekit.inference.scores import Scores

_NEIGHBOURS, _ROUNDS, _OWN_SHARE = 10, 3, 0.3
_KEPT = 0.8  # of each class's guesses
_PENALTY_PER_GUESS = 0.1  # so that the head follows clusters, and not each wrong guess
_LABEL_COPIES = 3
_COMPARED_AT_ONCE = 1024
# With few labels a class, guesses nearly always help, and the loss is too noisy to say otherwise by a small margin.
_FEW_PER_CLASS, _CLEARLY_WORSE = 30, 1.25


def better_probe(plain: Probe, spread: Probe, labels: int) -> Probe:
    if not (plain.held_out and spread.held_out):
        return spread
    allowed = _CLEARLY_WORSE if labels < _FEW_PER_CLASS * len(plain.head.bias) else 1
    plain_loss, spread_loss = (calibrated_loss(scores, False) for scores in (plain.held_out, spread.held_out))
    return spread if spread_loss <= allowed * plain_loss else plain


def spread_probe(probe: Probe, features: Features, folds: np.ndarray) -> Probe:
    """`folds` covers the labelled images, which come first in `features`. Each fold guesses without its own labels."""
    has_label = np.arange(features.labels.shape[0]) < len(folds)
    pool = features.select(~has_label)
    require(len(pool), "No image of --unlabeled can be read.")
    vectors = pool.vectors(pool.positions)
    neighbours = nearest_rows(vectors)

    def fit(known: Features) -> LinearHead:
        logits = blended(LogisticRegression(known, False).fit(probe.l2)(vectors), neighbours)
        rows, classes = surest(logits.cpu())
        guessed = pool.positions[rows]
        guesses = csr_array((np.ones(len(guessed), bool), (guessed, classes)), shape=features.labels.shape)
        positions = np.concatenate([known.positions.repeat(_LABEL_COPIES), guessed])
        both = replace(features, labels=features.labels + guesses, positions=positions)
        head = LogisticRegression(both, False).fit(_LABEL_COPIES * probe.l2 + _PENALTY_PER_GUESS * len(guessed))
        # A class that is rare among the guesses must stay as likely as the labels make it.
        return replace(head, bias=head.bias + _log_counts(known) - _log_counts(both))

    labelled = features.select(has_label)
    held_out = [scores for known, held in fold_splits(labelled, folds) for scores in fit(known).scores(held)]
    return Probe(fit(labelled), probe.l2, Scores.joined(held_out) if held_out else None)


def nearest_rows(vectors: Tensor) -> Tensor:
    """(images, neighbours), by the angle about their mean. An image's own row is among them."""
    unit = F.normalize(vectors - vectors.mean(dim=0))
    count = min(len(unit), 1 + _NEIGHBOURS)
    return torch.cat([(part @ unit.T).topk(count).indices for part in unit.split(_COMPARED_AT_ONCE)])


def blended(logits: Tensor, neighbours: Tensor) -> Tensor:
    for _ in range(_ROUNDS):
        logits = F.embedding_bag(neighbours, logits, mode="mean").lerp(logits, _OWN_SHARE)
    return logits


def surest(logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their classes. Each class keeps the same share, so that an easy one cannot crowd out the others."""
    top = logits.topk(2)
    classes, margins = top.indices[:, 0], top.values[:, 0] - top.values[:, 1]
    kept = torch.zeros(len(logits), dtype=torch.bool)
    for guess in classes.unique():
        own = classes == guess
        kept |= own & (margins >= margins[own].quantile(1 - _KEPT))
    return np.flatnonzero(kept), classes[kept].numpy()


def _log_counts(features: Features) -> Tensor:
    return torch.tensor(features.labels[features.positions].sum(axis=0), device=features.device).log1p()
