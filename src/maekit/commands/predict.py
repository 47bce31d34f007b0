"""The `predict` command."""

import csv
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from maekit.cli.command import Command
from maekit.commands.config import InferenceConfig, model_for
from maekit.common.console import say
from maekit.common.errors import require, require_positive
from maekit.common.files import atomic
from maekit.common.outputs import PREDICTION_COLUMNS, output_file
from maekit.common.settings import MAIN
from maekit.data.sources.source import Source
from maekit.data.sources.sources import Sources
from maekit.data.sources.table_file import as_text_cell
from maekit.inference.predictor import Predictor
from maekit.runtime.devices import single_process


@dataclass(frozen=True, kw_only=True)
class PredictConfig(InferenceConfig):
    """Write each image's most likely classes as CSV rows of path, label and score."""

    out: str | None = field(default=None, metadata=MAIN)
    """A .csv file. Without it the rows are printed."""
    top_k: int | None = None
    """Rows per image, best first. By default one, or for a multi-label model all that pass the threshold."""
    threshold: float | None = None
    """The lowest score to list; 0.5 for a multi-label model. An image with none gets a row with no label."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "top_k")
        require(self.threshold is None or 0 <= self.threshold <= 1, "--threshold must be from 0 to 1.")


def run(config: PredictConfig) -> Path | None:
    sources = Sources(config.source)
    source = sources.everything(config.data)
    out = None if config.out is None else output_file(config.out, ".csv", sources.files)
    with single_process(config, "predict") as runtime:
        predictor = Predictor(model_for(source, config, as_classifier=True), runtime, config.batch_size)
        rows = predictions(predictor, source, config)
        if out is None:
            _write(sys.stdout, rows)
            return None
        with atomic(out) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            _write(file, rows)
    say(f"Wrote {out}.")
    return out


def predictions(predictor: Predictor, source: Source, config: PredictConfig) -> Iterator[tuple[str, str, str]]:
    classes, multi_label = predictor.model.spec.classes, predictor.model.spec.multi_label
    count = min(len(classes), config.top_k or (len(classes) if multi_label else 1))
    threshold = config.threshold
    if threshold is None:
        threshold = 0.5 if multi_label and config.top_k is None and len(classes) > 1 else 0.0
    for batch in predictor.batches(source, "predict"):
        logits = predictor.logits(batch.images)
        scores, ids = (logits.sigmoid() if multi_label else logits.softmax(dim=1)).topk(count)
        for path, row_scores, row_ids in zip(batch.paths, scores.tolist(), ids.tolist(), strict=True):
            found = [
                (classes[i], f"{score:.6f}") for score, i in zip(row_scores, row_ids, strict=True) if score >= threshold
            ]
            for label, score in found or [("", "")]:
                yield as_text_cell(path), as_text_cell(label), score


def _write(file: TextIO, rows: Iterator[tuple[str, str, str]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(PREDICTION_COLUMNS)
    writer.writerows(rows)


predict = Command("predict", PredictConfig, run)
