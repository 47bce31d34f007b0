"""The `evaluate` command."""

import json
import math
from dataclasses import dataclass

import numpy as np

from maekit.cli.command import Command
from maekit.commands.config import InferenceConfig
from maekit.commands.fitting import model_for
from maekit.commands.misfits import onnx_for
from maekit.common.console import is_first_process, say, show_table
from maekit.common.errors import require
from maekit.data.sources.content import checksums
from maekit.data.sources.sources import EVALUATION, Sources
from maekit.inference.loaded import is_onnx
from maekit.inference.measure import USUAL_RECALL, measure, measure_onnx
from maekit.inference.metrics import ClassMetrics, Metrics, with_interval
from maekit.inference.predictor import Predictor
from maekit.runtime.devices import Runtime

_CLASSES_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(InferenceConfig):
    """Measure a classifier on labelled images. Of a source with splits, it takes the validation split."""

    json: bool = False
    """Print one JSON object, with every class and the confusion matrix."""
    recall: float = USUAL_RECALL
    """For two classes, multi-label and skewed data: the share of each class that its threshold must find."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.recall <= 1, "--recall must be above 0 and at most 1.")


def run(config: EvaluateConfig) -> Metrics:
    with Runtime(config) as runtime:
        sources = Sources(config.source)
        source = sources.with_labels(sources.open(config.data, EVALUATION))
        if is_onnx(config.model):
            require(runtime.world_size == 1, "An ONNX file runs as one process. Start it without a launcher.")
            return measure_onnx(onnx_for(source, config), source, runtime, config.recall)
        model = model_for(source, config, as_classifier=True)
        if len(model.trained_on) and (seen := np.isin(checksums(source), model.trained_on).sum()):
            say(f"The model has learnt from the labels of {seen:,} of these images, so expect less on new ones.")
        predictor = Predictor(model, runtime, config.batch_size)
        say(f"Evaluating {source.count:,} images of {source.name} in {predictor.precision}.")
        return measure(predictor, source, "evaluate", config.recall)


def show(config: EvaluateConfig, metrics: Metrics) -> None:
    if config.json:
        if is_first_process():
            print(json.dumps(metrics.to_json()))
        return
    present = [row for row in metrics.per_class if row.count]
    shown = present if len(present) <= _CLASSES_SHOWN else sorted(present, key=lambda row: row.recall or 0)
    header = ["class" if len(present) <= _CLASSES_SHOWN else "weakest classes", "images", "precision", "recall"]
    if present[0].ranking:
        header += ["AUC", f"threshold for {metrics.wanted_recall:g}% recall", "precision there"]
    show_table(header, map(_cells, shown[:_CLASSES_SHOWN]))
    totals = [(name, with_interval(metrics.results(), name)) for name in metrics.headline()]
    totals += [
        ("calibration_error", f"{metrics.calibration_error:.1f}"),
        ("loss", f"{metrics.loss:.4f}"),
        ("count", str(metrics.count)),
        ("unreadable", str(len(metrics.unreadable))),
    ]
    if is_first_process():
        print()
    show_table(["overall", "with 95% interval"], totals)


def _cells(row: ClassMetrics) -> list[object]:
    def rate(value: float | None) -> str:
        return "-" if value is None else f"{value:.1f}"

    cells = [row.name, row.count, rate(row.precision), rate(row.recall)]
    if ranking := row.ranking:
        cells += [rate(ranking.auc), f"{math.floor(1e4 * ranking.threshold) / 1e4}", rate(ranking.threshold_precision)]
    return cells


evaluate = Command("evaluate", EvaluateConfig, run, show)
