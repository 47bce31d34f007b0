"""What a release has stored must open in every later one. Never remake the files in `formats/`; add a folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from samples import labels_of, read_csv, train, weights

import maekit
from maekit import MaekitError
from maekit.models.checkpoint import VERSION_KEY
from maekit.training import stage


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "formats" / "1", tmp_path / "stored"))


def test_version_1_shards_open(stored):
    assert labels_of("shards") == {f"{name}/0{n}.jpg": (name,) for name in ("blue", "red") for n in range(2)}


@pytest.mark.parametrize("model", ["model", "run/checkpoints/step-000000002.pt"])
def test_version_1_weights_give_the_stored_scores(stored, model):
    found = read_csv(maekit.predict(model=model, data="shards", out="now.csv", precision="fp32"))
    for row, expected in zip(found, read_csv("scores.csv"), strict=True):
        assert (row["path"], row["label"]) == (expected["path"], expected["label"])
        assert float(row["score"]) == pytest.approx(float(expected["score"]), abs=2e-3)


def test_a_version_1_run_resumes(stored, capsys):
    run = maekit.classify(config="run/config.yaml")
    assert "Resuming from step 2" in capsys.readouterr().err
    assert [record["step"] for record in run.metrics()] == [1, 2, 3, 4]


def test_a_setting_that_a_recipe_has_gained_leaves_a_begun_run_as_it_was(stored, monkeypatch, capsys):
    read = stage.read_recipe
    monkeypatch.setattr(stage, "read_recipe", lambda *args: (read(*args)[0] | {"folds": 2}, set()))
    maekit.classify(config="run/config.yaml")
    assert "Resuming from step 2" in capsys.readouterr().err


def test_a_setting_that_is_newer_than_a_run_cannot_change_it(stored):
    with pytest.raises(MaekitError, match="skip_dropped_paths was False, now True.*--config run/config.yaml"):
        maekit.classify(config="run/config.yaml", skip_dropped_paths=True)


@pytest.mark.parametrize("file", ["shards/_info.json", "model/config.json", "run/checkpoints/step-000000002.pt"])
def test_a_newer_version_is_refused(stored, file):
    if file.endswith(".pt"):
        torch.save(torch.load(file) | {VERSION_KEY: 9}, file)
    else:
        content = json.loads(Path(file).read_text())
        content["maekit"]["format_version"] = 9
        Path(file).write_text(json.dumps(content))
    with pytest.raises(MaekitError, match="format version 9.*Upgrade maekit"):
        maekit.predict(model="model", data="shards")
        maekit.classify(config="run/config.yaml")


@pytest.fixture
def version(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "formats" / request.param, tmp_path / "stored"))


def assert_stored_scores(model):
    found = read_csv(maekit.predict(model=model, data="images", out="now.csv", precision="fp32"))
    assert [(row["path"], row["label"]) for row in found] == [
        (row["path"], row["label"]) for row in read_csv("scores.csv")
    ]
    assert [float(row["score"]) for row in found] == pytest.approx(
        [float(row["score"]) for row in read_csv("scores.csv")], abs=1e-4
    )


@pytest.mark.parametrize("version", ["1-deep", "2"], indirect=True)
def test_a_stored_run_on_deep_images_predicts_and_resumes_as_it_began(version, capsys):
    """`1-deep` has 16-bit and float files, and holds some out. `2` has four bands and a value range."""
    assert_stored_scores("model")
    run = maekit.classify(config="run/config.yaml")
    assert "Resuming from step 2" in capsys.readouterr().err
    torch.testing.assert_close(weights(run.path), weights(Path()), atol=1e-4, rtol=0)
    assert_stored_scores(run.model)


def test_only_what_an_earlier_release_would_misread_gets_a_new_version(trained, colours, tmp_path):
    for run, expected in ((trained("vit"), 1), (train("classify", colours, tmp_path, pixels={"channels": 1}), 2)):
        assert json.loads((run.model / "config.json").read_text())["maekit"]["format_version"] == expected
        assert torch.load(max(run.checkpoints.iterdir()))[VERSION_KEY] == expected
