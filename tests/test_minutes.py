"""--minutes and the forecast, against a clock that only the steps move."""

import json
import shutil
import time

import pytest
from processes import on_ranks
from samples import assert_same_weights, last_stage, train

from maekit import MaekitError
from maekit.training import length
from maekit.training.state import TrainState


@pytest.fixture
def clock(monkeypatch):
    """Each update takes a second, and nothing else any time."""
    now, update = [0.0], TrainState.update

    def slow_update(state, lr):
        now[0] += 1
        return update(state, lr)

    monkeypatch.setattr(TrainState, "update", slow_update)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr("maekit.common.clock.monotonic", lambda: now[0])
    monkeypatch.setattr(length, "_SCORING_COST", 0)
    return now


@pytest.mark.parametrize(
    ("stage", "changes"),
    [("mae", {"early_sizes": [8]}), ("simmim", {}), ("classify", {"ema": 0.9}), ("classify", {"folds": 3})],
)
def test_a_run_fills_its_minutes_and_equals_one_of_as_many_steps(stage, changes, colours, tmp_path, clock):
    timed = train(stage, colours, tmp_path / "timed", steps=None, minutes=1, **changes)
    assert 54 <= clock[0] <= 60
    counted = train(stage, colours, tmp_path / "counted", steps=last_stage(timed)["steps"], calibrate=None, **changes)
    if "folds" not in changes:  # whose calibration depends on the folds' lengths
        assert_same_weights(timed.path, counted.path)


def test_a_resumed_run_keeps_its_steps(colours, tmp_path, clock, monkeypatch):
    flags = {"steps": None, "minutes": 0.3, "save_every": 5}
    whole, cut = (train("mae", colours, tmp_path / name, **flags) for name in ("whole", "cut"))
    shutil.rmtree(cut.model)
    max(cut.checkpoints.iterdir()).unlink()
    monkeypatch.setattr("maekit.training.run.steps_that_fit", None)
    assert_same_weights(train("mae", colours, cut.path, **flags).path, whole.path)


def test_processes_agree_on_the_steps(trained, colours, tmp_path):
    run, _ = on_ranks(2, train, "distill", colours, tmp_path, teacher=trained("vit").path, steps=None, minutes=0.06)
    assert json.loads((run.path / "run.json").read_text())["plan"]["steps"] == run.metrics()[-1]["step"]


def test_a_run_soon_says_how_long_it_will_take_with_its_folds(colours, tmp_path, clock, capsys):
    train("classify", colours, tmp_path, steps=20, folds=2)
    assert capsys.readouterr().err.count("Training should take about 0:00:54 more") == 1


def test_a_teachers_pass_that_would_use_up_the_time_is_refused(trained, colours, tmp_path, monkeypatch):
    monkeypatch.setenv("MAEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("maekit.inference.predictor.Predictor.speed", lambda _: 0.1)
    with pytest.raises(MaekitError, match=r"about 7.0 minutes.*--unlabeled_count 2\."):
        train("distill", colours, tmp_path / "run", teacher=trained("vit"), teacher_once=True, steps=None, minutes=1)
