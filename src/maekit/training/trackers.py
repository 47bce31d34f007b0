"""Sending the metrics to TensorBoard, Weights & Biases or MLflow. A resumed run continues its tracked run."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from maekit.common.console import say
from maekit.common.errors import first_line
from maekit.common.files import write_text
from maekit.common.settings import Settings

Log = Callable[[dict[str, Any]], None]
_RETRY_SECONDS = 600  # a client may block for minutes before it gives up


@contextmanager
def tracking(name: str | None, folder: Path, settings: Settings) -> Iterator[Log]:
    """Yields a function that takes one record of metrics."""
    if name is None:
        yield lambda record: None
        return
    texts = {setting: str(value) for setting, value in settings.items()}
    sender = _Sender(name, partial(_TRACKERS[name], folder.resolve() / name, texts))
    try:
        sender.send()
        yield sender.log
    finally:
        sender.close()


class _Sender:
    """Keeps the records while the tracker is out of reach, so that an outage costs neither the run nor its curves."""

    def __init__(self, name: str, connect: Callable[[], AbstractContextManager[Log]]) -> None:
        self._name, self._connect = name, connect
        self._connection = ExitStack()
        self._log: Log | None = None
        self._unsent: list[dict[str, Any]] = []
        self._next_try = 0.0

    def log(self, record: dict[str, Any]) -> None:
        self._unsent.append({name: value for name, value in record.items() if value is not None})
        if time.monotonic() >= self._next_try:
            self.send()

    def send(self) -> None:
        try:
            self._log = self._log or self._connection.enter_context(self._connect())
            while self._unsent:
                self._log(self._unsent[0])
                del self._unsent[0]
        except Exception as error:  # each client has its own
            self._next_try = time.monotonic() + _RETRY_SECONDS
            say(f"{self._name} failed ({first_line(error)}). Training goes on, and metrics.jsonl has every record.")

    def close(self) -> None:
        if self._unsent:
            self.send()
        with suppress(Exception):
            self._connection.close()


def _run_id(folder: Path, create: Callable[[], str]) -> str:
    file = folder / "run_id"
    if not file.exists():
        write_text(file, create())
    return file.read_text()


@contextmanager
def _tensorboard(folder: Path, settings: dict[str, str]) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(record: dict[str, Any]) -> None:
        for name, value in record.items():
            writer.add_scalar(name, value, record["step"])
        writer.flush()

    with SummaryWriter(str(folder / "maekit")) as writer:
        writer.add_hparams(settings, {}, run_name=".")
        yield log


@contextmanager
def _wandb(folder: Path, settings: dict[str, str]) -> Iterator[Log]:
    import wandb

    run_id = _run_id(folder, lambda: uuid.uuid4().hex)
    project = os.environ.get("WANDB_PROJECT", "maekit")
    with wandb.init(project=project, id=run_id, resume="allow", dir=folder, config=settings) as run:
        run.define_metric("*", step_metric="step")  # its own step cannot go back to a checkpoint
        yield run.log


@contextmanager
def _mlflow(folder: Path, settings: dict[str, str]) -> Iterator[Log]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    folder.mkdir(exist_ok=True)
    server = os.environ.get("MLFLOW_TRACKING_URI")
    client = MlflowClient(server or f"sqlite:///{folder / 'mlflow.db'}")

    def create_run() -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "maekit")
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name, None if server else str(folder))
        run_id = client.create_run(experiment, run_name=folder.parent.name).info.run_id
        client.log_batch(run_id, params=[Param(*setting) for setting in settings.items()])
        return run_id

    def log(record: dict[str, Any]) -> None:
        now = time.time_ns() // 10**6
        client.log_batch(run_id, [Metric(name, value, now, record["step"]) for name, value in record.items()])

    run_id = _run_id(folder, create_run)
    client.update_run(run_id, "RUNNING")
    yield log
    client.set_terminated(run_id)


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
