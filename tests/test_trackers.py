"""Each tracker, offline."""

import pytest
from samples import train
from test_faults import interrupt, train_with_fault

from maekit.common.errors import Stopped


@pytest.fixture
def resumed(colours, tmp_path, monkeypatch):
    def run(tracker):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(Stopped):
            train_with_fault(2, interrupt, "mae", colours, "run", tracker=tracker)
        folder = train("mae", colours, "run", tracker=tracker)
        assert [path.name for path in tmp_path.iterdir()] == ["run"]
        return folder.path.resolve() / tracker, [record["loss"] for record in folder.metrics()]

    return run


def test_tensorboard_has_one_curve(resumed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, losses = resumed("tensorboard")
    events = EventAccumulator(str(folder / "maekit")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)


def test_wandb_keeps_its_run(resumed, capsys):
    import wandb

    folder, losses = resumed("wandb")
    wandb.teardown()
    parts = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {part.name for part in parts} == {f"run-{(folder / 'run_id').read_text()}.wandb"}
    assert repr(losses[-1]).encode() in b"".join(part.read_bytes() for part in parts)
    assert "wandb failed" not in capsys.readouterr().err


def test_mlflow_has_one_curve_even_after_an_outage(resumed, monkeypatch, capsys):
    from mlflow import MlflowClient

    log_batch, outages = MlflowClient.log_batch, [ConnectionError("no route")]

    def failing_once(client, run_id, metrics=(), **others):
        if metrics and outages:
            raise outages.pop()
        return log_batch(client, run_id, metrics, **others)

    monkeypatch.setattr(MlflowClient, "log_batch", failing_once)
    folder, losses = resumed("mlflow")
    assert "mlflow failed (no route). Training goes on" in capsys.readouterr().err
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("maekit").experiment_id])
    assert run.info.status == "FINISHED"
    history = {point.step: point.value for point in client.get_metric_history(run.info.run_id, "loss")}
    assert history == pytest.approx(dict(enumerate(losses, 1)))
