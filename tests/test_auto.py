import json
import shlex
import shutil

import pytest
import torch
from processes import on_ranks
from samples import COLOURS, assert_same_weights, colour_folders, last_stage, new_model

import maekit
from maekit import MaekitError
from maekit.commands import auto, auto_plan
from maekit.inference.predictor import Predictor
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
    compare = auto.compare_routes
    monkeypatch.setattr(auto, "compare_routes", lambda *models: sorted(compare(*models), key=lambda r: r.name != route))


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
    assert len(commands) == 3 and ("--second_teacher" in commands[-1]) == (route == "both together")
    for _, stage, *words in commands:
        getattr(maekit, stage).main(words)
        assert "has already finished" in capsys.readouterr().err
    assert_same_weights(run.path, run.path / last)
    assert maekit.evaluate(model=run, data=colours).top1 > 90
    assert (last_stage(run)["scored_on"], last_stage(run)["results"]["count"]) == ("teacher", 33)
    assert all(name in run.report.read_text() for name in ("frozen teacher", "both together", "95% interval"))


def test_it_resumes_with_the_same_plan_and_refuses_another(flags, tmp_path, capsys):
    run = maekit.auto(**flags, out=tmp_path)
    plan = json.loads((tmp_path / "run.json").read_text())["plan"]
    shutil.rmtree(run.model)
    with pytest.raises(MaekitError, match="minutes was 0.1, now 0.2"):
        maekit.auto(**flags | {"minutes": 0.2}, out=tmp_path)
    capsys.readouterr()
    maekit.auto(**flags, out=tmp_path)
    assert capsys.readouterr().err.count("has already finished") == 3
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
    routes = auto_plan.compare_routes(with_scores(first, images), with_scores(second.flip(0)[4:], images.flip(0)[4:]))
    assert routes[0].teachers == [(0,), (1,), (0, 1)][best] and len(routes[0].scores) == 36


def test_a_slower_machine_gets_smaller_images_and_fewer_taught_ones(monkeypatch):
    model = new_model("vit_tiny_patch16_224", (224, 224), {"depth": 1, "embed_dim": 12})

    def plan(speed):
        monkeypatch.setattr(Predictor, "speed", lambda self: speed * (224 / self.model.spec.image_size[0]) ** 2)
        return auto_plan.make_plan(model, model, 600, auto_plan.Counts(100, 0, 50_000), Runtime(DeviceConfig()))

    assert plan(1000) == auto_plan.Plan(224, 224, 209_900, None)
    slow = plan(5)
    assert (slow.teacher_size, slow.student_size, slow.fine_tuning_minutes) == (
        160,
        112,
        2,
    ) and slow.taught_images < 2000
