"""Sending the metrics to TensorBoard, Weights & Biases or MLflow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from maekit.common.settings import Settings

Log = Callable[[dict[str, Any]], None]


@contextmanager
def tracking(name: str | None, folder: Path, settings: Settings) -> Iterator[Log]:
    """Yields a function that takes one record of metrics."""
    if name is None:
        yield lambda record: None
        return
    kind = LOGGER_TYPE_TO_CLASS[name]
    tracker = kind("maekit", str(folder / name)) if kind.requires_logging_directory else kind("maekit")
    tracker.start()
    tracker.store_init_configuration({setting: str(value) for setting, value in settings.items()})
    try:
        yield lambda record: tracker.log({k: v for k, v in record.items() if v is not None}, step=record["step"])
    finally:
        tracker.finish()
