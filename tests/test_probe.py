"""Linear probes, the feature cache, and the classifier that `probe --out` saves."""

import json
import shutil
import tempfile

import numpy as np
import pytest
import timm
import torch
from processes import on_ranks
from samples import COLOURS, colour_folders, new_model, read_csv, timm_outputs, train, weights, write_files
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import maekit
from maekit import MaekitError
from maekit.inference import feature_cache, features, logistic, probes
from maekit.inference.predictor import Predictor
from maekit.inference.scores import Scores
from maekit.models.folder import save_model


def stored(vectors, targets):
    file = tempfile.TemporaryFile()  # noqa: SIM115
    vectors.astype(np.float32).tofile(file)
    return features.Features(file, vectors.shape[1], csr_array(targets), np.arange(len(vectors)), torch.device("cpu"))


def correlated(count, width=60):
    """Features with correlated, repeated and constant columns, of which the first `count` rows are to learn from."""
    generator = np.random.default_rng(0)
    labels = generator.integers(4, size=count + 1000)
    causes = generator.normal(size=(4, width))[labels] + 3 * generator.normal(size=(len(labels), width))
    mixed = causes * np.logspace(0, -2, width) @ generator.normal(size=(width, width))
    vectors = np.column_stack([mixed, mixed[:, :3], np.ones(len(labels))])
    return vectors, StandardScaler().fit(vectors[:count]).transform(vectors), labels, np.arange(len(labels)) < count


def logits(head, rows):
    return Scores.joined(list(head.scores(rows))).logits


@pytest.mark.parametrize(("count", "l2"), [(40, 1), (40, 100), (600, 1)])
def test_logistic_regression_gives_scikit_learns_scores(count, l2, monkeypatch):
    monkeypatch.setattr(features, "_CHUNK", 256)
    monkeypatch.setattr(features, "_VALUES_IN_MEMORY", 10_000)
    vectors, scaled, labels, known = correlated(count)
    rows = stored(vectors, np.eye(4, dtype=bool)[labels])
    head = logistic.LogisticRegression(rows.select(known), False).fit(l2)
    theirs = LogisticRegression(C=1 / l2, tol=1e-8, max_iter=5000).fit(scaled[known], labels[known])
    assert head.converged
    assert np.allclose(logits(head, rows.select(~known)).softmax(1), theirs.predict_proba(scaled[~known]), atol=0.02)


def test_with_several_labels_each_class_is_its_own_regression():
    vectors, scaled, labels, known = correlated(200)
    targets = np.column_stack([labels < 2, labels % 2 == 0])
    rows = stored(vectors, targets)
    ours = logits(logistic.LogisticRegression(rows.select(known), True).fit(1), rows).sigmoid()
    for column in range(2):
        theirs = (
            LogisticRegression(tol=1e-8, max_iter=5000)
            .fit(scaled[known], targets[known, column])
            .predict_proba(scaled)[:, 1]
        )
        assert np.allclose(ours[:, column], theirs, atol=0.02)


def test_the_cross_validated_penalty_does_as_well_as_a_grid_search():
    vectors, scaled, labels, known = correlated(120)
    rows = stored(vectors, np.eye(4, dtype=bool)[labels])
    probe = probes.fit_probe(rows.select(known), np.where(known, np.arange(len(known)) % 10, -1), False)
    grid = GridSearchCV(LogisticRegression(max_iter=2000), {"C": np.logspace(-3, 2, 6)}, scoring="neg_log_loss")
    theirs = grid.fit(scaled[known], labels[known]).best_estimator_.score(scaled[~known], labels[~known])
    assert (logits(probe.head, rows.select(~known)).argmax(1).numpy() == labels[~known]).mean() > theirs - 0.015
    assert sorted(probe.held_out.positions.tolist()) == list(range(120))


def test_nearest_neighbours_are_scikit_learns(monkeypatch):
    monkeypatch.setattr(features, "_CHUNK", 64)
    vectors, _, labels, known = correlated(300)
    rows = stored(vectors, np.eye(4, dtype=bool)[labels])
    ours = Scores.joined(list(probes.knn_scores(rows.select(known), rows.select(~known), 20))).logits.argmax(1)
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    assert ours.tolist() == knn.fit(vectors[known], labels[known]).predict(vectors[~known]).tolist()


def test_a_probe_that_does_not_converge_says_so(trained, colours, monkeypatch, capsys):
    monkeypatch.setattr(logistic, "MAX_ITERATIONS", 1)
    assert not maekit.probe(model=trained("mae"), data=colours, l2=0.01).converged
    assert "did not converge" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "pool"), [("mae", "model"), ("mae", "mean"), ("simmim", "mean"), ("deit", "model")])
def test_a_saved_probe_is_an_ordinary_classifier(trained, tmp_path, name, pool):
    pale = {name: tuple(100 + value // 8 for value in colour) for name, colour in COLOURS.items()}
    data = colour_folders(tmp_path / "data", 12, pale)
    result = maekit.probe(model=trained(name), data=data, pool=pool, out=tmp_path / "run")
    assert result.top1 == maekit.probe(model=trained(name), data=data, pool=pool).top1 > 80
    rows = read_csv(maekit.predict(model=result, data=data, out=tmp_path / "p.csv"))
    theirs = timm_outputs(result, [data / row["path"] for row in rows]).softmax(dim=1)
    assert [row["label"] for row in rows] == [list(COLOURS)[index] for index in theirs.argmax(dim=1)]
    assert np.mean([row["path"].startswith(row["label"]) for row in rows]) > 0.9
    assert [float(row["score"]) for row in rows] == pytest.approx(theirs.amax(dim=1).tolist(), abs=0.02)


def test_a_saved_probe_teaches_exports_and_publishes(trained, colours, tmp_path):
    probe = maekit.probe(model=trained("mae"), data=colours, out=tmp_path / "probe")
    student = train("distill", colours, tmp_path / "student", teacher=probe, steps=30)
    assert maekit.evaluate(model=student, data=colours).top1 > 90
    assert maekit.export(model=probe, format="onnx", out=tmp_path / "m.onnx").exists()
    maekit.publish(model=probe, repo="me/x", dry_run=True, out=tmp_path / "upload")
    assert "On 48 images in cross-validation" in (tmp_path / "upload/README.md").read_text()
    assert not list((tmp_path / "upload").glob("trained_on*"))
    with pytest.raises(MaekitError, match="different run: l2 was unset"):
        maekit.probe(model=trained("mae"), data=colours, out=tmp_path / "probe", l2=5)


def test_a_probe_of_a_model_that_learnt_these_labels_scores_only_the_others(trained, colours, tmp_path):
    assert maekit.probe(model=trained("vit"), data=colours).count == 6
    run = train("classify", colours, tmp_path, val_share=0)
    assert maekit.probe(model=run, data=colours).scored_on == "training"


@pytest.fixture
def computed(tmp_path, monkeypatch):
    """How many images each batch of features had, with an empty cache."""
    monkeypatch.setenv("MAEKIT_CACHE", str(tmp_path / "cache"))
    counts, pooled = [], Predictor.pooled
    monkeypatch.setattr(Predictor, "pooled", lambda self, x, *args: counts.append(len(x)) or pooled(self, x, *args))
    return counts


def test_features_are_computed_once_for_all_commands(trained, colours, tmp_path, computed):
    encoder = trained("mae")
    first = maekit.probe(model=encoder, data=colours)
    assert sum(computed) == 48
    copy = shutil.copytree(colours, tmp_path / "copy")
    assert maekit.probe(model=encoder, data=copy, out=tmp_path / "probe").top1 == first.top1
    maekit.suggest(model=encoder, data=copy, out=tmp_path / "s.csv")
    frozen = maekit.classify(init=encoder, data=copy, freeze_backbone=True, out=tmp_path / "frozen")
    assert sum(computed) == 48
    assert maekit.evaluate(model=frozen, data=colours).top1 == 100

    shutil.copy(next(colour_folders(tmp_path / "new", 1, {"red": (200, 9, 9)}).glob("*/*")), copy / "red/00.jpg")
    maekit.probe(model=encoder, data=copy)
    assert sum(computed) == 49
    for other in ({"image_size": 24}, {"pool": "mean"}, {"model": trained("mae_cross")}):
        computed.clear()
        maekit.probe(**{"model": encoder, "data": colours} | other)
        assert sum(computed) == 48


def test_shrunken_shards_do_not_share_their_originals_features(trained, colours, tmp_path, computed):
    for data in (maekit.shard(data=colours, out=tmp_path / "shards", max_side=8, workers=1), colours):
        maekit.probe(model=trained("mae"), data=data)
    assert sum(computed) == 96


def test_the_cache_keeps_its_limit_and_survives_damage(trained, colours, tmp_path, computed, monkeypatch):
    monkeypatch.setattr(feature_cache, "_FILE_BYTES", 1)
    monkeypatch.setattr(feature_cache, "_LIMIT", 3000)
    first = maekit.probe(model=trained("mae"), data=colours, batch_size=8)
    files = list((tmp_path / "cache/features").iterdir())
    assert 0 < sum(file.stat().st_size for file in files) <= 3000
    files[0].write_bytes(files[0].read_bytes()[:-9])
    assert maekit.probe(model=trained("mae"), data=colours, batch_size=8) == first


def frozen_run(**flags):
    return maekit.classify(freeze_backbone=True, **flags).path


def test_a_frozen_run_is_the_same_on_two_processes(trained, colours, tmp_path):
    flags = {"init": trained("mae").path, "data": colours}
    alone, (shared, _) = frozen_run(out=tmp_path / "a", **flags), on_ranks(2, frozen_run, out=tmp_path / "b", **flags)
    torch.testing.assert_close(weights(alone), weights(shared), atol=1e-3, rtol=1e-3)


def test_an_encoder_that_states_518_pixels_runs_at_224(colours, tmp_path, capsys):
    shape = {"embed_dim": 16, "depth": 1, "num_heads": 1}
    save_model(new_model("vit_small_patch14_dinov2", (518, 518), shape), tmp_path / "dino")
    for size, flags in ((224, {}), (28, {"image_size": 28})):
        saved = maekit.probe(model=tmp_path / "dino", data=colours, out=tmp_path / str(size), **flags).model
        assert json.loads((saved / "config.json").read_text())["pretrained_cfg"]["input_size"] == [3, size, size]
        assert ("is run at 224 px" in capsys.readouterr().err) == (not flags)
    assert timm.create_model(f"local-dir:{saved}", pretrained=True)(torch.zeros(1, 3, 28, 28)).shape == (1, 3)


def test_a_bad_file_is_passed_over_with_a_full_cache_too(trained, colours, tmp_path, computed):
    data = write_files(shutil.copytree(colours, tmp_path / "data"), {"red/cut.jpg": b"\xff\xd8\xff"})
    assert [maekit.probe(model=trained("mae"), data=data).count for _ in range(2)] == [48, 48]
    val = write_files(colour_folders(tmp_path / "val", 2, {"red": (200, 9, 9)}), {"red/cut.jpg": b""})
    flags = {"teacher": trained("vit"), "teacher_once": True, "val": val, "max_unreadable": 0.5}
    assert train("distill", data, tmp_path / "student", **flags).model.exists()


def test_the_recipe_goes_by_the_labels_and_the_weights(trained, colours, tmp_path, monkeypatch):
    monkeypatch.setattr("maekit.finetune.from_labels._MANY_IMAGES", 40)
    save_model(new_model("test_resnet", (96, 96)), tmp_path / "published")
    rows = [(file, file.parent.name if n % 4 == 0 else None) for n, file in enumerate(sorted(colours.glob("*/*")))]
    (tmp_path / "t.csv").write_text("path,label\n" + "".join(f"{file},{label or ''}\n" for file, label in rows))
    rates = [
        maekit.classify.configure({"init": tmp_path / "published", "data": data}).optim.lr
        for data in (tmp_path / "t.csv", colours)
    ]
    assert rates == [5e-5, 1e-3]
