"""The `predict` command."""

import csv
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TextIO

from maekit.cli.command import Command
from maekit.commands.config import InferenceConfig
from maekit.commands.misfits import onnx_for
from maekit.common.console import say
from maekit.common.errors import require, require_positive
from maekit.common.files import atomic
from maekit.common.outputs import PREDICTION_COLUMNS, output_file
from maekit.common.settings import MAIN, Given
from maekit.data.sources.source import Source
from maekit.data.sources.sources import Sources
from maekit.data.sources.table_file import as_text_cell
from maekit.inference.loaded import is_onnx
from maekit.inference.prediction import Prediction


@dataclass(frozen=True, kw_only=True)
class PredictConfig(InferenceConfig):
    """Write each image's most likely classes as CSV rows of path, label and score."""

    out: Given | None = field(default=None, metadata=MAIN)
    """A .csv file. Without it the rows are printed, or in Python each image's result is returned."""
    top_k: int | None = None
    """Rows per image in the CSV, best first. By default one, or for a multi-label model all that pass the threshold."""
    threshold: float | None = None
    """The lowest score to list in the CSV; 0.5 for a multi-label model. An image with none gets a row with no label."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "top_k")
        require(self.threshold is None or 0 <= self.threshold <= 1, "--threshold must be from 0 to 1.")


def run(config: PredictConfig) -> Any:
    """The file's path, or without `out` a `Prediction` for each image."""
    sources = Sources(config.source)
    source = sources.everything(config.data)
    out = None if config.out is None else output_file(config.out, ".csv", sources.files)
    found = (_of_onnx if is_onnx(config.model) else _of_network)(source, config)
    if out is None:
        return found
    with atomic(out) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        _write(file, found, config)
    say(f"Wrote {out}.")
    return out


def _of_onnx(source: Source, config: PredictConfig) -> Iterator[Prediction]:
    model = onnx_for(source, config)
    for _, path, scores in model.over(source, "predict"):
        yield Prediction.of(scores, model.classes, model.multi_label, path)


def _of_network(source: Source, config: PredictConfig) -> Iterator[Prediction]:
    # These import torch, which an ONNX file does without.
    from maekit.commands.fitting import model_for
    from maekit.inference.predictor import Predictor
    from maekit.runtime.devices import single_process

    with single_process(config, "predict") as runtime:
        yield from Predictor(model_for(source, config, as_classifier=True), runtime, config.batch_size).predictions(
            source
        )


def _write(file: TextIO, predictions: Iterator[Prediction], config: PredictConfig) -> None:
    first = next(predictions)  # so that an error comes before the header
    lists_all = first.multi_label and config.top_k is None and len(first.classes) > 1
    threshold = (0.5 if lists_all else 0.0) if config.threshold is None else config.threshold
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(PREDICTION_COLUMNS)
    for prediction in chain([first], predictions):
        best = prediction.top(len(first.classes) if lists_all else config.top_k or 1, threshold)
        for label, score in [(label, f"{score:.6f}") for label, score in best] or [("", "")]:
            writer.writerow([as_text_cell(prediction.path or ""), as_text_cell(label), score])


def show(config: PredictConfig, result: Any) -> None:
    if config.out is None:
        _write(sys.stdout, result, config)


predict = Command("predict", PredictConfig, run, show)
