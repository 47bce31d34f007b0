import json
import shlex
import shutil

import numpy as np
import pytest
import tifffile
import torch
from processes import on_ranks
from samples import COLOURS, assert_same_weights, colour_folders, last_stage, new_model

import maekit
from maekit import MaekitError
from maekit.commands.auto import published, routes
from maekit.inference.predictor import Predictor
from maekit.models.load import load_model
from maekit.models.spec import Model
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import Runtime


@pytest.fixture(scope="module")
def flags(trained, tmp_path_factory):
    root = tmp_path_factory.mktemp("auto")
    shifted = {name: tuple(value + 9 for value in colour) for name, colour in COLOURS.items()}
    return {
        "data": colour_folders(root / "labelled", 11, shifted),
        "unlabeled": colour_folders(root / "photos", 110, shifted),
        "student": trained("vit").path,
        "teacher": trained("mae").path,
        "minutes": 0.1,
    }


def taking(route, monkeypatch):
    compare = routes.compare_routes
    monkeypatch.setattr(
        routes, "compare_routes", lambda *models: sorted(compare(*models), key=lambda r: r.name != route)
    )


@pytest.mark.parametrize(
    ("route", "last"),
    [("frozen teacher", "distilled"), ("both together", "distilled"), ("fine-tuned student", "self-trained")],
)
def test_each_route_ends_in_a_model_that_its_printed_commands_made(
    route, last, flags, colours, tmp_path, monkeypatch, capsys
):
    taking(route, monkeypatch)
    run = maekit.auto(**flags, out=tmp_path / "my run")
    commands = [shlex.split(line[2:]) for line in capsys.readouterr().err.splitlines() if line.startswith("$ ")]
    assert len(commands) == (4 if last == "distilled" else 3) and ("--second_teacher" in commands[-1]) == (
        route == "both together"
    )
    for _, stage, *words in commands:
        getattr(maekit, stage).main(words)
        assert "has already finished" in capsys.readouterr().err
    assert_same_weights(run.path, run.path / last)
    assert maekit.evaluate(model=run, data=colours).top1 > 90
    assert (last_stage(run)["scored_on"], last_stage(run)["results"]["count"]) == ("teacher", 33)
    assert all(name in run.report.read_text() for name in ("frozen teacher", "both together", "95% interval"))


@pytest.mark.parametrize(
    ("route", "backbone", "stages"),
    [
        ("small CNN", "vit", ["mae", "classify", "classify", "classify", "distill"]),
        ("both together", "swin", ["simmim", "classify", "classify", "classify", "distill"]),
        ("fine-tuned student", "vit", ["mae", "classify", "classify", "classify"]),
    ],
)
def test_from_scratch_takes_no_outside_weights(route, backbone, stages, flags, tmp_path, monkeypatch, capsys):
    taking(route, monkeypatch)
    images = {name: flags[name] for name in ("data", "unlabeled")}
    run = maekit.auto(**images, from_scratch=True, backbone=backbone, minutes=0.01, out=tmp_path)
    commands = [shlex.split(line[2:]) for line in capsys.readouterr().err.splitlines() if line.startswith("$ ")]
    assert [words[1] for words in commands] == stages
    for _, stage, *words in commands:
        getattr(maekit, stage).main(words)
        assert "has already finished" in capsys.readouterr().err
    spec = load_model(str(run.model)).spec
    assert (spec.is_swin, spec.base_model, spec.is_published) == (backbone == "swin", None, False)
    assert (last_stage(run)["scored_on"], last_stage(run)["results"]["count"]) == ("validation", 9)


def test_from_scratch_is_scored_even_when_no_label_can_be_spared(flags, tmp_path):
    data = colour_folders(tmp_path / "few", 3)
    run = maekit.auto(data=data, unlabeled=flags["unlabeled"], from_scratch=True, minutes=0.01, out=tmp_path / "run")
    assert last_stage(run)["scored_on"] == "teacher"


def test_many_bands_are_trained_from_scratch_even_without_unlabelled_images(tmp_path):
    for number in range(12):
        (tmp_path / f"bands/{number % 2}").mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(number).integers(0, 4000, (16, 16, 5), dtype="uint16")
        tifffile.imwrite(
            tmp_path / f"bands/{number % 2}/{number}.tif", values, photometric="minisblack", planarconfig="contig"
        )
    run = maekit.auto(data=tmp_path / "bands", minutes=0.01, out=tmp_path / "run")
    assert load_model(str(run.model)).spec.preprocessing.channels == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"from_scratch": True}, "takes no --student"), ({"backbone": "swin"}, "needs --from_scratch")],
)
def test_flags_of_the_other_route_are_refused(changes, message, flags, tmp_path):
    with pytest.raises(MaekitError, match=message):
        maekit.auto(**flags, **changes, out=tmp_path)


def test_with_time_a_self_trained_student_is_scored_on_labels_of_its_own(flags, tmp_path, monkeypatch):
    taking("fine-tuned student", monkeypatch)
    monkeypatch.setattr(published, "_ENOUGH_TO_START_AFRESH", 0)
    run = maekit.auto(**flags, out=tmp_path)
    assert (last_stage(run)["scored_on"], last_stage(run)["results"]["count"]) == ("validation", 9)


def test_it_resumes_with_the_same_plan_and_refuses_another(flags, tmp_path, monkeypatch, capsys):
    taking("frozen teacher", monkeypatch)
    run = maekit.auto(**flags, out=tmp_path)
    plan = json.loads((tmp_path / "run.json").read_text())["plan"]
    shutil.rmtree(run.model)
    with pytest.raises(MaekitError, match="minutes was 0.1, now 0.2"):
        maekit.auto(**flags | {"minutes": 0.2}, out=tmp_path)
    capsys.readouterr()
    maekit.auto(**flags, out=tmp_path)
    assert capsys.readouterr().err.count("has already finished") == 4
    assert json.loads((tmp_path / "run.json").read_text())["plan"]["sizes"] == plan["sizes"]


def test_it_runs_on_two_processes(flags, colours, tmp_path):
    run, _ = on_ranks(2, run_auto, out=tmp_path, **flags)
    assert maekit.evaluate(model=run, data=colours).top1 > 90


def run_auto(**flags):
    return maekit.auto(**flags)


def test_without_unlabelled_images_it_only_fine_tunes(flags, tmp_path):
    run = maekit.auto(data=flags["data"], student=flags["student"], out=tmp_path)
    assert last_stage(run)["scored_on"] == "cross-validation" and not (tmp_path / "frozen").exists()


def test_it_names_the_weights_that_it_cannot_get(flags, tmp_path, hub):
    with pytest.raises(MaekitError, match="student's weights are needed.*vit_tiny_patch16_224"):
        maekit.auto(data=flags["data"], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def with_scores(logits, checksums):
    model = new_model("test_resnet", (8, 8), classes=("a", "b"))
    targets = torch.eye(2).bool()[checksums % 2]
    held_out = {"logits": logits * (2 * targets - 1.0), "targets": targets, "checksums": checksums}
    return Model(model.spec, model.network, held_out=held_out)


@pytest.mark.parametrize(
    ("frozen", "fine_tuned", "best"),
    [
        ([1, 1, 1, 1], [1, -2, -2, 1], 0),
        ([-2, 1, -2, 1], [1, 1, 1, 1], 1),
        ([-1, 3, 3, 3], [3, -1, 3, 3], 2),
        ([-2, -2, 3, 3], [3, 3, -1, 3], 1),
    ],
)
def test_routes_are_compared_on_the_same_images(frozen, fine_tuned, best):
    images = torch.arange(40)
    first, second = (torch.tensor(margins).repeat(10)[:, None] for margins in (frozen, fine_tuned))
    found = routes.compare_routes(
        "frozen",
        with_scores(first, images),
        with_scores(second.flip(0)[4:], images.flip(0)[4:]),
        routes.favouring_the_student,
    )
    assert found[0].teachers == [(0,), (1,), (0, 1)][best] and len(found[0].scores) == 36


@pytest.mark.parametrize(("losses", "best"), [((1, 0.8, 0.85), (0, 1)), ((1, 0.7, 0.85), (1,)), ((0.7, 1, 0.8), (0,))])
def test_from_scratch_both_teach_unless_one_is_clearly_better(losses, best):
    assert routes.favouring_both(dict(zip([(0,), (1,), (0, 1)], losses, strict=True))) == best


def test_a_slower_machine_gets_smaller_images_and_fewer_taught_ones(monkeypatch):
    model = new_model("vit_tiny_patch16_224", (224, 224), {"depth": 1, "embed_dim": 12})

    def plan(speed, side=500):
        monkeypatch.setattr(Predictor, "speed", lambda self: speed * (224 / self.model.spec.image_size[0]) ** 2)
        return published.make_plan(model, model, 600, published.Counts(100, 0, 50_000), side, Runtime(DeviceConfig()))

    assert plan(1000) == published.Plan(224, 224, 224, 209_900, None)
    plans = plan(60), plan(60, side=150), plan(40), plan(40, side=64)
    sizes = [(each.student_size, each.distilled_size) for each in plans]
    assert sizes == [(160, 224), (160, 160), (128, 160), (128, 128)]
    assert plan(130).student_size == 224  # as fine-tuning on so few labels fits
    slow = plan(5)
    assert (slow.teacher_size, slow.student_size, slow.fine_tuning_minutes) == (160, 112, 3)
    assert slow.taught_images < 2000


@pytest.mark.parametrize(
    ("losses", "best"), [((0.42, 0.8, 0.47), (0, 1)), ((0.42, 1.2, 0.6), (0,)), ((1, 0.5, 0.48), (1,))]
)
def test_from_published_weights_both_teach_unless_one_is_far_better(losses, best):
    assert routes.favouring_the_student(dict(zip([(0,), (1,), (0, 1)], losses, strict=True))) == best
