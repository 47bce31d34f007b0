"""`mae --teacher`, and the probe that pretraining logs."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from processes import on_ranks
from samples import (
    COLOURS,
    assert_same_weights,
    colour_folders,
    last_stage,
    new_model,
    settings,
    timm_outputs,
    train,
    write_files,
)

import maekit
from maekit import MaekitError
from maekit.inference.predictor import Predictor
from maekit.models.folder import save_model
from maekit.models.load import load_model
from maekit.models.spec import Model
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.run_folder import RunFolder
from maekit.training.setup import make_loader

SMALL = {"embed_dim": 32, "depth": 2, "num_heads": 2}
TEACHERS = {
    "vit_tiny_patch16_224": ((32, 32), SMALL),
    "vit_small_patch14_reg4_dinov2": ((28, 28), SMALL),
    "swin_tiny_patch4_window7_224": ((16, 16), {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}),
    "test_resnet": ((64, 64), {}),
}


@pytest.mark.parametrize("architecture", TEACHERS)
def test_the_targets_are_what_timm_gives_for_each_image_at_the_teachers_own_input(architecture, colours, tmp_path):
    model = new_model(architecture, *TEACHERS[architecture], license="mit")
    own = replace(model.spec.preprocessing, mean=(0.1, 0.2, 0.3), std=(0.5, 0.6, 0.7))
    save_model(Model(replace(model.spec, preprocessing=own), model.network), tmp_path / "teacher/model")
    flags = settings("mae", colours, tmp_path / "run", teacher=tmp_path / "teacher", steps=20)
    config = maekit.mae.configure(flags)
    method = maekit.mae.method_for(config, Inputs(config.source), Runtime(config))
    method.start()
    batch = make_loader(method, 6).build((3, slice(0, 8)))
    teacher = RunFolder(tmp_path / "teacher")
    everything = timm_outputs(teacher, sorted(colours.glob("*/*")))
    centred = timm_outputs(teacher, [colours / path for path in batch.paths]) - everything.mean(dim=0)
    expected = centred / everything.var(dim=0, correction=0).mean().sqrt()
    torch.testing.assert_close(method.prepare(batch, None).teacher_features, expected, rtol=0, atol=0.05)

    run = maekit.mae(**flags)
    losses = [record["feature_loss"] for record in run.metrics()]
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
    assert last_stage(run)["teacher"] == {"architecture": architecture, "base_model": None, "license": "mit"}
    assert maekit.reconstruct(model=run, data=colours).size > (16, 16)


def test_a_pass_that_does_not_fit_the_minutes_is_refused(colours, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(Predictor, "speed", lambda _: 0.01)
    with pytest.raises(MaekitError, match="about 80.0 minutes. Raise --minutes, or lower --teacher_size"):
        train("mae", colours, tmp_path, teacher=trained("vit"), teacher_size=12, steps=None, minutes=1)


def test_it_resumes_exactly_and_is_the_same_on_two_processes(colours, trained, tmp_path):
    flags = {"teacher": str(trained("cnn").path), "save_every": 3, "val": colours, "optim": {"name": "lars"}}
    whole = train("mae", colours, tmp_path / "whole", **flags)
    shutil.copytree(
        whole.path, tmp_path / "cut", ignore=shutil.ignore_patterns("model", max(whole.checkpoints.iterdir()).name)
    )
    with pytest.raises(MaekitError, match="the teacher"):
        train("mae", colours, tmp_path / "cut", **flags | {"teacher": trained("vit")})
    resumed = train("mae", colours, tmp_path / "cut", **flags)
    assert_same_weights(resumed.path, whole.path)
    assert resumed.metrics()[-1]["probe_at_start"] == whole.metrics()[-1]["probe_at_start"]
    on_ranks(2, train, "mae", colours, tmp_path / "two", **flags)
    assert_same_weights(tmp_path / "two", whole.path, 1e-4)


def test_the_encoder_remembers_the_labels_that_its_teacher_learnt(colours, trained, tmp_path):
    encoder = train("mae", colours, tmp_path / "taught", teacher=trained("vit"))
    encoder = train("mae", colours, tmp_path / "continued", init=encoder)
    learnt = [load_model(str(run.model)).backbone_trained_on.tolist() for run in (encoder, trained("vit"))]
    assert learnt[0] == learnt[1] != []


@pytest.mark.parametrize("stage", ["mae", "simmim"])
def test_pretraining_logs_a_probe_that_changes_no_weight(stage, colours, tmp_path):
    files = sorted(colours.glob("*/*"))
    shuffled = {f"{n % 3}/{n}.jpg": file.read_bytes() for n, file in enumerate(files)}
    flat = {f"{n}.jpg": file.read_bytes() for n, file in enumerate(files)}
    vals = {
        "right": colours,
        "random": write_files(tmp_path / "a", shuffled),
        "none": write_files(tmp_path / "b", flat),
    }
    vals["one class"] = colour_folders(tmp_path / "c", 4, {"red": COLOURS["red"]})
    runs = {name: train(stage, colours, tmp_path / name, val=val, validate_every=3) for name, val in vals.items()}
    probes = {
        name: [each["probe_top1"] for each in run.metrics() if "probe_top1" in each] for name, run in runs.items()
    }
    assert probes["right"] == [100, 100] and max(probes["random"]) < 60 and probes["none"] == probes["one class"] == []
    assert_same_weights(runs["right"].path, runs["none"].path)
    assert not json.loads((runs["right"].model / "config.json").read_text())["num_classes"]
