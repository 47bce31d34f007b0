import shutil

import pytest
import torch
from processes import on_ranks
from samples import COLOURS, SWIN, assert_same_weights, colour_folders, last_stage, new_model, train

import maekit
from maekit import MaekitError
from maekit.objectives.classification import LabelLoss
from maekit.objectives.pseudo_labels import PseudoLabelled

STRONG = {"augment": {"operations": 1, "magnitude": 3, "mixup": 0.2}, "steps": 40, "batch_size": 16}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Mostly red images, a few green ones, and grey ones of no class."""
    root = tmp_path_factory.mktemp("pool")
    for each, colour in ((40, (200, 60, 60)), (4, (60, 200, 60)), (12, (128, 128, 128))):
        colour_folders(root, each, {str(each): colour})
    return root


@pytest.mark.parametrize("backbone", [{}, SWIN, {"backbone": "test_resnet"}])
def test_every_backbone_keeps_its_rare_classes_beside_a_skewed_pool(colours, pool, tmp_path, backbone):
    run = train("classify", colours, tmp_path, unlabeled=pool, **STRONG | backbone)
    assert maekit.evaluate(model=run, data=colours).balanced_accuracy > 90
    counts = torch.load(max(run.checkpoints.glob("step-*")))["objective"]["counts"].sum(dim=1)
    assert list(COLOURS)[counts.argmax()] == "red"


def test_each_class_keeps_its_surest_guesses_and_no_doubtful_one():
    objective = PseudoLabelled(new_model("test_resnet", (8, 8), classes=("common", "rare", "none")), LabelLoss())
    common, rare, of_no_class = torch.linspace(0.9, 0.999, 80), torch.linspace(0.7, 0.8, 8), torch.full((8,), 0.5)
    best = torch.cat([common, rare, of_no_class])
    guesses = torch.tensor([0] * 80 + [1] * 8 + [2] * 8)
    logits = torch.where(torch.eye(3).bool()[guesses], best[:, None], (1 - best[:, None]) / 2).log()
    objective.pseudo_labels(logits)
    objective.end_step()
    labels = objective.pseudo_labels(logits)
    kept = labels.sum(dim=0)
    assert 56 <= kept[0] < 72 and 6 <= kept[1] < 8 and kept[2] == 0
    assert labels[79].tolist() == [1, 0, 0] and not labels[0].any()


def test_a_resumed_run_is_exact_and_processes_agree(trained, colours, pool, tmp_path, capsys):
    changes = STRONG | {"init": trained("vit").path, "unlabeled": pool, "steps": 8, "save_every": 4}
    whole = train("classify", colours, tmp_path / "whole", **changes)
    cut = train("classify", colours, tmp_path / "cut", **changes)
    shutil.rmtree(cut.model)
    max(cut.checkpoints.iterdir()).unlink()
    assert_same_weights(train("classify", colours, cut.path, **changes).path, whole.path)
    assert "Resuming from step 4" in capsys.readouterr().err
    shared, _ = on_ranks(2, train, "classify", colours, tmp_path / "two", **changes)
    assert_same_weights(shared.path, whole.path, 1e-3)


def test_the_starting_classifiers_score_is_passed_on_only_while_they_agree(colours, tmp_path):
    first = train("classify", colours, tmp_path / "first", folds=2, steps=30)
    flags = {"init": first, "unlabeled": colour_folders(tmp_path / "photos", 60)}
    stage = last_stage(train("classify", colours, tmp_path / "second", optim={"lr": 1e-4}, **flags))
    assert (stage["scored_on"], stage["results"]["top1"]) == ("teacher", last_stage(first)["results"]["top1"])
    ruined = train("classify", colours, tmp_path / "ruined", optim={"name": "adamw", "lr": 30.0}, **flags)
    assert last_stage(ruined)["results"]["top1"] < 80


def test_several_labels_per_image_are_refused(colours, pool, tmp_path):
    with pytest.raises(MaekitError, match="one label per image"):
        train("classify", colours, tmp_path, unlabeled=pool, multi_label=True)
