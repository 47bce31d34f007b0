"""Stated scores: their intervals, what they come from, calibration, and thresholds."""

import json

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
import torch
from processes import on_ranks
from samples import COLOURS, assert_same_weights, colour_folders, last_stage, read_csv, timm_outputs, train, tree

import maekit
from maekit import MaekitError
from maekit.data.sources.holdout import assign_folds
from maekit.data.sources.sources import Sources
from maekit.finetune import supervised
from maekit.inference.calibration import fit_scale
from maekit.inference.metrics import interval
from maekit.inference.scores import Scores
from maekit.models.load import load_model
from maekit.training.trainer import Trainer


def shades(root, each, shift, names=tuple(COLOURS)):
    return colour_folders(root, each, {name: tuple(value + shift for value in COLOURS[name]) for name in names})


@pytest.mark.parametrize(("right", "count"), [(0, 1), (19, 20), (20, 20), (81, 100), (4000, 5000)])
def test_the_interval_is_wilsons(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert interval(100 * right / count, count) == pytest.approx(100 * np.array(expected), abs=1e-4)


def test_every_place_states_the_count_and_the_interval(colours, tmp_path, capsys):
    run = train("classify", colours, tmp_path / "run", steps=30)
    assert "Top-1 is 100.0% (95% interval 61.0 to 100.0), on 6 validation images" in capsys.readouterr().err
    results = last_stage(run)["results"]
    assert (results["count"], round(results["top1_low"]), results["top1_high"]) == (6, 61, 100)
    assert "On 6 validation" in run.report.read_text() and "61.0 to 100.0" in run.report.read_text()
    maekit.publish(model=run, repo="me/x", dry_run=True, out=tmp_path / "upload")
    assert "| Top-1 accuracy | 100.0 | 61.0 to 100.0 |" in (tmp_path / "upload/README.md").read_text()
    maekit.evaluate.main(["--model", str(run.path), "--data", str(colours), "--json"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["top1_low"] == pytest.approx(92.59, abs=0.01)
    assert "has learnt from the labels of 42 of these images" in printed.err


def test_only_a_large_validation_set_chooses_and_its_score_is_then_no_estimate(colours, tmp_path, monkeypatch, capsys):
    small = train("classify", colours, tmp_path / "small", validate_every=1)
    last = load_model(str(small.checkpoints / "step-000000006.pt")).network.state_dict()
    torch.testing.assert_close(load_model(str(small.model)).network.state_dict(), last, atol=0, rtol=0)
    assert "Keeping the weights" not in capsys.readouterr().err

    monkeypatch.setattr(supervised, "_FEWEST_TO_CHOOSE", 6)
    large = train("classify", colours, tmp_path / "large")
    assert "Keeping the weights" in capsys.readouterr().err
    maekit.publish(model=large, repo="me/x", dry_run=True, out=tmp_path / "upload")
    card = (tmp_path / "upload/README.md").read_text()
    assert "not an estimate" in card and "model-index" not in card


def test_folds_spread_each_class_and_keep_copies_together(tmp_path):
    tree(tmp_path, *(f"a/{n}.jpg" for n in range(9)), *(f"b/{n}.jpg" for n in range(3)), "c/0.jpg")
    (tmp_path / "a/copy.jpg").write_bytes((tmp_path / "a/0.jpg").read_bytes())
    folds = assign_folds(Sources().open(str(tmp_path)), 3)
    assert folds[0] == folds[9] and sorted(np.bincount(folds[:10])) == [3, 3, 4]
    assert sorted(folds[10:13]) == [0, 1, 2] and folds[13] == -1


def test_random_labels_score_chance_though_the_model_learns_them_all(tmp_path):
    data = tree(tmp_path / "noise", *(f"{n % 2}/{n}.jpg" for n in range(40)))
    changes = {"steps": 60, "batch_size": 40, "crop": {"min_scale": 1, "max_aspect": 1}, "pixels": {"fit": "whole"}}
    run = train("classify", data, tmp_path / "run", folds=2, **changes)
    stage = last_stage(run)
    assert (stage["images"], stage["scored_on"], stage["results"]["count"]) == (40, "cross-validation", 40)
    assert stage["results"]["top1_low"] < 50 < stage["results"]["top1_high"]
    on_training_images = maekit.evaluate(model=run, data=data, pixels={"fit": "whole"})
    assert on_training_images.top1 > 90
    rows = read_csv(maekit.predict(model=run, data=data, out=tmp_path / "p.csv"))
    assert np.mean([float(row["score"]) for row in rows]) < 0.7


def cross_validated(data, out):
    return last_stage(train("classify", data, out, folds=3, calibrate=False))["results"]


def test_cross_validation_changes_no_weight_and_resumes_inside_a_fold(colours, tmp_path, monkeypatch):
    expected = cross_validated(colours, tmp_path / "whole")
    assert_same_weights(tmp_path / "whole", train("classify", colours, tmp_path / "plain", val_share=0).path)
    trained, train_step = [], Trainer.train_step

    def failing(trainer, batches):
        trained.append(trainer.stage)
        if len(trained) == 15:
            raise KeyboardInterrupt
        train_step(trainer, batches)

    monkeypatch.setattr(Trainer, "train_step", failing)
    with pytest.raises(KeyboardInterrupt):
        cross_validated(colours, tmp_path / "cut")
    assert cross_validated(colours, tmp_path / "cut") == expected
    assert set(trained[15:]) == {"fold 2/3", "fold 3/3"}
    assert on_ranks(2, cross_validated, colours, tmp_path / "two") == [pytest.approx(expected, abs=0.01)] * 2


def test_a_student_is_not_scored_on_what_its_teacher_has_learnt(colours, tmp_path, capsys):
    teacher = train("classify", colours, tmp_path / "teacher", val_share=0)
    student = train("distill", colours, tmp_path / "student", teacher=teacher)
    assert "none can be held out" in capsys.readouterr().err
    assert last_stage(student)["images"] == 48 and "top1" not in last_stage(student)["results"]
    mixed = shades(tmp_path / "mixed", 2, 5)
    (mixed / "red/seen.jpg").write_bytes((colours / "red/00.jpg").read_bytes())
    other = shades(tmp_path / "other", 6, -5)
    assert last_stage(train("classify", other, tmp_path / "next", init=student, val=mixed))["results"]["count"] == 6


def test_a_test_split_is_scored_once_and_reaches_the_card(colours, tmp_path):
    shades(tmp_path / "data/train", 10, 3)
    shades(tmp_path / "data/test", 4, 6)
    run = train("classify", tmp_path / "data", tmp_path / "run", steps=30)
    expected = maekit.evaluate(model=run, data=f"{tmp_path}/data:test").results()
    assert last_stage(run)["test_results"] == pytest.approx(expected, abs=0.01)
    assert last_stage(run)["results"]["count"] == 3
    for count, flags in ((12, {}), (48, {"test": colours})):
        maekit.publish(model=run, repo="me/x", dry_run=True, out=tmp_path / str(count), **flags)
        assert f"On {count} test images" in (tmp_path / str(count) / "README.md").read_text()
    with pytest.raises(MaekitError, match="validated on every image"):
        learnt_all = train("classify", colours, tmp_path / "all", val_share=0)
        maekit.publish(model=learnt_all, repo="me/x", dry_run=True, test=colours)


def test_a_faulty_test_split_does_not_cost_the_model(tmp_path, capsys):
    shades(tmp_path / "data/train", 5, 3, ("red", "blue"))
    shades(tmp_path / "data/test", 2, 6)
    assert train("classify", tmp_path / "data", tmp_path / "run").model.exists()
    assert "The test split is not scored" in capsys.readouterr().err


@pytest.mark.parametrize("multi_label", [False, True])
def test_calibration_finds_the_true_temperature_and_never_claims_certainty(multi_label):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=generator)
    if multi_label:
        targets = torch.rand(4000, 5, generator=generator) < logits.sigmoid()
    else:
        targets = torch.eye(5).bool()[torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]]
    assert fit_scale(Scores(3 * logits, targets, torch.arange(4000)), multi_label) == pytest.approx(1 / 3, rel=0.06)
    perfect = torch.eye(2).repeat(19, 1)
    scale = fit_scale(Scores(2 * perfect - 1, perfect.bool(), torch.arange(38)), multi_label)
    assert torch.tensor(scale * (1 if multi_label else 2)).sigmoid() == pytest.approx(39 / 40, abs=1e-3)


def test_calibration_is_in_the_head_and_changes_no_label(trained, colours, tmp_path):
    flags = {"teacher": trained("vit"), "val": shades(tmp_path / "val", 11, 4), "steps": 12}
    runs = [train("distill", colours, tmp_path / str(on), calibrate=on, **flags) for on in (False, True)]
    raw, calibrated = (timm_outputs(run, sorted(colours.glob("*/*"))) for run in runs)
    scale = calibrated[0, 0] / raw[0, 0]
    assert scale > 1.1
    torch.testing.assert_close(calibrated, scale * raw, atol=1e-4, rtol=1e-4)


def test_auc_curve_threshold_and_calibration_error_match_scikit_learn(tmp_path):
    run = train("classify", tree(tmp_path / "a", *(f"{n % 2}/{n}.jpg" for n in range(20))), tmp_path / "run", steps=20)
    files = sorted(tree(tmp_path / "b", *(f"{n % 2 * (n % 3 > 0)}/{n}.jpg" for n in range(60))).glob("*/*"))
    true = np.array([file.parent.name == "1" for file in files])
    rows = read_csv(maekit.predict(model=run, data=tmp_path / "b", out=tmp_path / "p.csv", top_k=2, precision="fp32"))
    by_path = {row["path"]: float(row["score"]) for row in rows if row["label"] == "1"}
    scores = np.array([by_path[f"{file.parent.name}/{file.name}"] for file in files])
    ours = maekit.evaluate(model=run, data=tmp_path / "b", recall=0.8, precision="fp32").to_json()
    precision, recall, thresholds = sklearn.metrics.precision_recall_curve(true, scores)
    wanted = np.flatnonzero(recall >= 0.8)[-1]
    assert ours["auc"] == pytest.approx(100 * sklearn.metrics.roc_auc_score(true, scores), abs=0.1)
    assert ours["per_class"][1]["threshold"] == pytest.approx(thresholds[wanted], abs=1e-4)
    assert ours["per_class"][1]["threshold_precision"] == pytest.approx(
        100 * precision[wanted], abs=1
    )  # a bin may hold two
    assert ours["per_class"][1]["curve"][9] == pytest.approx(100 * precision[recall >= 0.5].max(), abs=0.1)
    best, right = np.maximum(scores, 1 - scores), (scores > 0.5) == true
    gaps = [abs((best - right)[(10 * best).astype(int) == n].sum()) for n in range(11)]
    assert ours["calibration_error"] == pytest.approx(100 * sum(gaps) / 60, abs=0.01)
    assert "Precision against recall" in run.report.read_text()


def test_weights_that_keep_no_record_of_their_images_give_no_estimate(trained, colours, tmp_path):
    checkpoint = max(trained("vit").checkpoints.iterdir())
    assert last_stage(train("classify", colours, tmp_path / "a", init=checkpoint, folds=2))["scored_on"] == "unsure"
    val = shades(tmp_path / "val", 2, 5)
    assert last_stage(train("classify", colours, tmp_path / "b", init=checkpoint, val=val))["scored_on"] == "validation"
