import tempfile

import numpy as np
import pytest
import torch
from processes import on_ranks
from samples import assert_same_weights, colour_folders, last_stage
from scipy.sparse import csr_array
from sklearn.neighbors import NearestNeighbors

import maekit
from maekit import MaekitError
from maekit.inference.features import Features
from maekit.inference.logistic import LinearHead
from maekit.inference.probes import Probe, fit_probe
from maekit.inference.scores import Scores
from maekit.inference.spreading import better_probe, nearest_rows, spread_probe


def noise(count, seed):
    return np.random.default_rng(seed).normal(size=(count, 64)).astype("f")


def clusters(classes, seed):
    """Too noisy for a few labels to place them."""
    return 0.45 * noise(3, 0)[classes] + noise(len(classes), seed)


def both_probes(vectors, labels):
    count, everything = len(labels), np.arange(len(vectors))
    matrix = csr_array((np.ones(count, bool), (np.arange(count), labels)), shape=(len(vectors), 3))
    with tempfile.TemporaryFile() as file:
        vectors.tofile(file)
        features, folds = Features(file, 64, matrix, everything, torch.device("cpu")), np.arange(count) % 4
        plain = fit_probe(features.select(everything < count), folds, False)
        return plain, spread_probe(plain, features, folds)


@pytest.mark.parametrize("shares", [(1 / 3, 1 / 3, 1 / 3), (0.7, 0.2, 0.1)])
def test_unlabelled_clusters_help_every_class_alike(shares):
    labels, test = np.arange(12) % 3, np.arange(900) % 3
    pool = np.random.default_rng(1).choice(3, 1500, p=shares)
    probes = both_probes(clusters(np.concatenate([labels, pool]), 2), labels)
    answers = [probe.head(torch.tensor(clusters(test, 3))).argmax(dim=1).numpy() for probe in probes]
    plain, spread = ((each != test).mean() for each in answers)
    assert spread < 0.6 * plain


def test_random_labels_score_by_chance_even_with_their_copies_in_the_pool():
    _, spread = both_probes(np.tile(noise(120, 4), (3, 1)), np.random.default_rng(5).integers(0, 3, 120))
    scores = spread.held_out
    assert len(scores) == 120 and scores.targets.gather(1, scores.logits.argmax(1, True)).float().mean() < 0.45


def test_neighbours_are_scikit_learns():
    vectors = noise(1100, 6).astype(float) + 5
    centred = vectors - vectors.mean(axis=0)
    expected = NearestNeighbors(n_neighbors=11, metric="cosine").fit(centred).kneighbors(centred)[1]
    assert np.array_equal(nearest_rows(torch.tensor(vectors)), expected)


@pytest.mark.parametrize(
    ("wrong", "labels", "spreads"), [(21, 20, True), (21, 200, False), (40, 20, False), (19, 200, True)]
)
def test_guesses_are_dropped_where_they_do_harm(wrong, labels, spreads):
    def probe(mistakes):
        targets = torch.eye(2).bool()[torch.arange(100) % 2]
        logits = targets.float() * torch.where(torch.arange(100) < mistakes, -1, 1)[:, None]
        return Probe(LinearHead(torch.eye(2), torch.zeros(2)), 1, Scores(logits, targets, torch.arange(100)))

    plain, spread = probe(20), probe(wrong)
    assert better_probe(plain, spread, labels) is (spread if spreads else plain)


def classify(**flags):
    return maekit.classify(freeze_backbone=True, **flags)


def test_the_command_scores_its_model_and_gives_the_same_on_two_processes(trained, colours, tmp_path):
    flags = {"init": trained("mae").path, "data": colours, "unlabeled": colour_folders(tmp_path / "photos", 40)}
    run = classify(**flags, out=tmp_path / "one")
    assert (last_stage(run)["scored_on"], last_stage(run)["results"]["count"]) == ("cross-validation", 48)
    assert maekit.evaluate(model=run, data=colours).top1 > 90
    assert_same_weights(run.path, on_ranks(2, classify, **flags, out=tmp_path / "two")[0].path, 1e-3)
    with pytest.raises(MaekitError, match="needs --epochs 0"):
        classify(**flags, epochs=1, out=tmp_path / "steps")
    with pytest.raises(MaekitError, match="one label per image"):
        classify(**flags, multi_label=True, out=tmp_path / "several")
