"""The `evaluate` command."""

import json
from dataclasses import dataclass

from maekit.cli.command import Command
from maekit.commands.config import InferenceConfig, model_for
from maekit.common.console import is_first_process, say, show_table
from maekit.data.sources.labels import class_ids
from maekit.data.sources.sources import EVALUATION, Sources
from maekit.inference.metrics import Metrics, measure
from maekit.inference.predictor import Predictor
from maekit.runtime.devices import Runtime

_CLASSES_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(InferenceConfig):
    """Measure a classifier on labelled images. Of a source with splits, it takes the validation split."""

    json: bool = False
    """Print one JSON object, with every class and the confusion matrix."""


def run(config: EvaluateConfig) -> Metrics:
    with Runtime(config) as runtime:
        sources = Sources(config.source)
        source = sources.with_labels(sources.open(config.data, EVALUATION))
        model = model_for(source, config, as_classifier=True)
        ids = class_ids(source, model.spec.classes, model.spec.label_aliases())
        predictor = Predictor(model, runtime, config.batch_size)
        say(f"Evaluating {source.count:,} images of {source.name} in {predictor.precision}.")
        return measure(predictor, source, ids, "evaluate")


def show(config: EvaluateConfig, metrics: Metrics) -> None:
    if config.json:
        if is_first_process():
            print(json.dumps(metrics.to_json()))
        return
    present = [row for row in metrics.per_class if row.count]
    shown = present if len(present) <= _CLASSES_SHOWN else sorted(present, key=lambda row: row.recall or 0)
    rates = ((row, "-" if row.precision is None else f"{row.precision:.1f}") for row in shown[:_CLASSES_SHOWN])
    show_table(
        ["class" if len(present) <= _CLASSES_SHOWN else "weakest classes", "images", "precision", "recall"],
        [(row.name, row.count, precision, f"{row.recall:.1f}") for row, precision in rates],
    )
    totals = [(name, f"{value:.2f}") for name, value in metrics.headline().items()]
    totals += [
        ("loss", f"{metrics.loss:.4f}"),
        ("count", str(metrics.count)),
        ("unreadable", str(len(metrics.unreadable))),
    ]
    if is_first_process():
        print()
    show_table(["overall", ""], totals)


evaluate = Command("evaluate", EvaluateConfig, run, show)
