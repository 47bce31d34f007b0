import os
from dataclasses import replace

import pytest
import timm
import torch
from processes import on_ranks
from samples import COLOURS, SWIN, colour_folders, last_stage, settings, timm_outputs, train, weights, write_files

import maekit
from maekit import MaekitError
from maekit.data.augment.augmenter import Normaliser
from maekit.data.batch import Batch
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.spec import Model, ModelSpec, build
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.setup import make_loader
from maekit.training.teacher import Teacher
from maekit.training.teacher_cache import OutputCache

MIXED = {"operations": 2, "mixup": 0.8, "cutmix": 1.0, "erase": 0.25}


def losses(run):
    return [record["loss"] for record in run.metrics()]


@pytest.fixture
def teacher_calls(monkeypatch):
    calls, call = [], Teacher.__call__
    monkeypatch.setattr(Teacher, "__call__", lambda self, images: calls.append(len(images)) or call(self, images))
    return calls


def test_the_result_is_a_distilled_deit_that_averages_its_heads(trained):
    model, images = (
        timm.create_model(f"local-dir:{trained('deit').model}", pretrained=True).eval(),
        torch.randn(2, 3, 16, 16),
    )
    tokens = model.forward_features(images)
    torch.testing.assert_close(model(images), (model.head(tokens[:, 0]) + model.head_dist(tokens[:, 1])) / 2)
    checkpoint = torch.load(max(trained("deit").checkpoints.iterdir()))
    assert checkpoint["objective"].keys() == {f"network.{name}" for name in model.state_dict()}
    assert "agreement" in trained("deit").report.read_text()


def test_a_teacher_is_aligned_by_name_and_fed_its_own_way():
    spec = ModelSpec("test_resnet", Preprocessing((32, 32), (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)), classes=("c", "a", "b"))
    network, runtime = build(spec).eval(), Runtime(DeviceConfig(precision="fp32"))
    student_input, pixels = Normaliser([0.9] * 3, [0.2] * 3, runtime.device), 255 * torch.rand(2, 3, 16, 16)
    enlarged = torch.nn.functional.interpolate(pixels / 255, (32, 32), mode="bilinear")
    expected = network(
        (enlarged - torch.tensor(spec.preprocessing.mean).view(3, 1, 1))
        / torch.tensor(spec.preprocessing.std).view(3, 1, 1)
    )
    teacher = Teacher(Model(spec, network), ["a", "b", "c"], Preprocessing((16, 16), (0.9,) * 3, (0.2,) * 3), runtime)
    torch.testing.assert_close(teacher(student_input(pixels)), expected[:, [1, 2, 0]], atol=1e-4, rtol=0)


def test_an_unfit_teacher_is_refused_before_training(trained, colours, tmp_path):
    other = colour_folders(tmp_path / "images", 2, {"red": COLOURS["red"], "blue": COLOURS["blue"], "pink": (9, 9, 9)})
    with pytest.raises(MaekitError, match="Only in the data: 'pink'. Only in the teacher: 'green'"):
        train("distill", other, tmp_path / "run", teacher=trained("vit"))
    with pytest.raises(MaekitError, match="no trained head. Run `maekit classify --init"):
        train("distill", colours, tmp_path / "run", teacher=trained("mae"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("student", ["mae", "swin", "cnn"])
def test_students_of_every_kind_learn_from_a_swin_without_any_label(trained, colours, tmp_path, student):
    flat = write_files(tmp_path / "flat", {f"{n}.jpg": file.read_bytes() for n, file in enumerate(colours.glob("*/*"))})
    changes = {"mae": {"init": trained("mae")}, "swin": SWIN, "cnn": {"backbone": "test_resnet"}}[student]
    run = train(
        "distill", None, tmp_path / "run", teacher=trained("swin"), unlabeled=flat, steps=50, batch_size=16, **changes
    )
    assert maekit.evaluate(model=run, data=colours).top1 > 90
    assert ("dist_token" in weights(run.path)) == (student == "mae")


@pytest.mark.parametrize("loss", ["hard", "soft"])
def test_cached_and_live_teachers_give_the_same_loss(trained, colours, tmp_path, loss, teacher_calls):
    changes = {"teacher": trained("vit"), "unlabeled": colours, "augment": MIXED, "loss": loss, "steps": 7}
    cache = {"views": 1, "folder": tmp_path / "cache"}
    live = train("distill", colours, tmp_path / "live", **changes)
    filling = train("distill", colours, tmp_path / "filling", cache=cache, **changes)
    assert len(teacher_calls) == 14
    reusing = train("distill", colours, tmp_path / "reusing", cache=cache, **changes)
    train("distill", colours, tmp_path / "another student", cache=cache, **changes | SWIN | {"steps": 20})
    assert len(teacher_calls) == 14
    assert losses(live) == losses(filling) == losses(reusing)


def test_replayed_views_are_the_ones_that_the_teacher_saw(trained, colours, tmp_path, monkeypatch):
    changes = {"teacher": trained("vit"), "unlabeled": colours, "augment": MIXED, "steps": 20, "loss": "soft"}
    changes["cache"] = {"views": 1, "folder": tmp_path / "cache"}
    shared, _ = on_ranks(2, train, "distill", colours, tmp_path / "shared", **changes)
    cached = train("distill", colours, tmp_path / "cached", **changes)
    monkeypatch.setattr(OutputCache, "read", lambda self, batch: None)
    assert losses(train("distill", colours, tmp_path / "live", **changes)) == pytest.approx(losses(cached), rel=1e-3)
    assert losses(shared) == pytest.approx(losses(cached), rel=1e-2)


def test_a_stale_cache_is_never_used(trained, tmp_path, teacher_calls):
    images = colour_folders(tmp_path / "images")
    base = {"teacher": trained("vit"), "steps": 1, "cache": {"views": 1, "folder": tmp_path / "cache"}}
    variants = [
        {},
        {"teacher": trained("swin")},
        {"augment": MIXED},
        {"crop": {"flip": True}},
        {"seed": 1},
        {"image_size": 24},
    ]
    for number, variant in enumerate(variants):
        train("distill", images, tmp_path / str(number), **base | variant)
    os.utime(images / "red" / "05.jpg", (1, 1))
    train("distill", images, tmp_path / "touched", **base)
    assert len(teacher_calls) == len(variants) + 1


def test_the_cache_keeps_the_top_scores_and_distrusts_a_torn_record(tmp_path):
    cache, logits = OutputCache(tmp_path / "c", 4, 50, top_k=5), 3 * torch.randn(4, 50)
    batch = Batch(torch.zeros(4, 3, 1, 1), torch.zeros(4, 50), torch.arange(4), step=2)
    assert cache.read(batch) is None
    assert torch.equal(cache.write(batch, logits), cache.read(batch))
    torch.testing.assert_close(cache.read(batch).softmax(1).topk(5), logits.softmax(1).topk(5))
    os.truncate(tmp_path / "c", (tmp_path / "c").stat().st_size - 7)
    assert cache.read(batch) is None


@pytest.mark.parametrize("teacher", ["vit", "deit"])
def test_a_teacher_that_runs_once_gives_each_row_its_own_images_scores(
    trained, colours, tmp_path, teacher, teacher_calls
):
    other = colour_folders(tmp_path / "other", 5, dict(reversed(COLOURS.items())))
    flags = {"teacher": trained(teacher), "second_teacher": trained("swin"), "unlabeled": other, "teacher_once": True}
    config = maekit.distill.configure(settings("distill", colours, tmp_path, augment={"mixup": 1.0}, **flags))
    method = maekit.distill.method_for(config, Inputs(config.source), Runtime(config))
    method.start()
    batch = make_loader(method, 6).build((3, slice(0, 8)))
    files = [(colours if row < 2 else other) / path for row, path in enumerate(batch.paths)]
    expected = ((timm_outputs(trained(teacher), files) + timm_outputs(trained("swin"), files)) / 2).softmax(dim=1)
    mixed = method.augmenter(replace(batch, targets=expected)).targets
    torch.testing.assert_close(method.prepare(batch, None).teacher_logits.softmax(dim=1), mixed, atol=0.01, rtol=0)
    assert not teacher_calls


def test_a_student_inherits_its_teachers_score_only_as_far_as_it_has_learnt(colours, tmp_path):
    teacher = train("classify", colours, tmp_path / "teacher", folds=2, steps=30)
    flags = {"teacher": teacher, "unlabeled": colour_folders(tmp_path / "photos", 120), "teacher_once": True}
    good = train("distill", colours, tmp_path / "good", steps=30, **flags)
    bad = train("distill", colours, tmp_path / "bad", steps=1, optim={"lr": 1e-9}, **flags)
    for student in (good, bad):
        stated = last_stage(student)["results"]
        assert stated["top1_low"] - 5 <= maekit.evaluate(model=student, data=colours).top1 <= stated["top1_high"] + 5
    assert last_stage(good)["results"]["top1"] > 90 > 80 > last_stage(bad)["results"]["top1"]


def test_validation_images_among_the_unlabelled_are_not_taught(trained, colours, tmp_path):
    val = colour_folders(tmp_path / "val", 4, {name: (5, *colour[1:]) for name, colour in COLOURS.items()})
    pool = colour_folders(tmp_path / "pool", 9, {name: (5, *colour[1:]) for name, colour in COLOURS.items()})
    run = train("distill", colours, tmp_path / "run", teacher=trained("vit"), unlabeled=pool, val=val)
    assert last_stage(run)["images"] == 48 + 27 - 12
