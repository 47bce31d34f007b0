"""The `probe` command: how well frozen features separate the classes, and the classifier that they give."""

import json
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from maekit.cli.command import Command
from maekit.commands.config import InferenceConfig
from maekit.commands.fitting import model_for
from maekit.common.console import show_table
from maekit.common.errors import require, require_positive
from maekit.common.settings import EXECUTION, LOCATION, MAIN, Given
from maekit.data.sources.holdout import assign_folds
from maekit.data.sources.labels import class_ids
from maekit.data.sources.sources import Sources
from maekit.inference.estimates import Score, for_lineage, held_out_record, score_test_split
from maekit.inference.frozen import FrozenClassifier
from maekit.inference.metrics import SCORED_ON, Metrics, with_interval
from maekit.inference.predictor import Pooling, Predictor
from maekit.models.adapt import as_classifier
from maekit.report.figures import classifier_report
from maekit.runtime.devices import single_process
from maekit.training.identity import deciding_settings, inputs_identity, settings_yaml
from maekit.training.run import save_results
from maekit.training.run_folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(InferenceConfig):
    """Score a model's frozen features with a linear classifier and nearest neighbours, and save that classifier."""

    out: Given | None = field(default=None, metadata=MAIN | EXECUTION)
    """A run folder for the linear classifier. Without it, nothing is saved."""
    val: Given | None = field(default=None, metadata=LOCATION)
    """Images to score on. By default the source's validation split, or else the scores come from cross-validation."""
    pool: Pooling = "model"
    """`model` is what the model's own head would read, and `mean` averages the patch tokens."""
    neighbours: int = field(default=20, metadata=EXECUTION)
    """How many nearest neighbours vote."""
    l2: float | None = None
    """The penalty, as scikit-learn's 1 / C on standardised features. By default, cross-validation chooses it."""
    json: bool = field(default=False, metadata=EXECUTION)
    """Print one JSON object."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "neighbours", "l2")


@dataclass(frozen=True)
class ProbeResult:
    """`top1` and its interval are the linear classifier's. Without images to hold out, there are no scores."""

    l2: float
    converged: bool
    model: Path | None = None
    scored_on: str | None = None
    count: int = 0
    top1: float | None = None
    top1_low: float | None = None
    top1_high: float | None = None
    linear_top1: float | None = None
    knn_top1: float | None = None
    knn_top1_low: float | None = None
    knn_top1_high: float | None = None

    def __fspath__(self) -> str:
        require(self.model, "This probe was not saved. Give it an `out`.")
        return str(self.model)


def run(config: ProbeConfig) -> ProbeResult:
    sources = Sources(config.source)
    train, val = sources.labelled(config.data, config.val, share=0)
    classes = tuple(train.label_counts.classes)
    if val:  # to refuse unknown classes before the work
        class_ids(val, classes, {})
    can_score = val or assign_folds(train, 2).max() >= 0
    require(can_score or config.out, f"{train.name} has too few images of each class to hold any out. Give --val.")
    multi_label = any(source.label_counts.multi_label for source in (train, val) if source)
    folder = None if config.out is None else RunFolder(Path(config.out).expanduser())

    with single_process(config, "probe") as runtime, folder.locked() if folder else nullcontext():
        model, pool = model_for(train, config, as_classifier=False), config.pool
        if folder:
            identity = inputs_identity("probe", [(train, True)], (val, True) if val else None, [model])
            folder.claim(identity | deciding_settings(config), {}, settings_yaml(config))
            model, pool = as_classifier(model, classes, multi_label, mean_pooled=pool == "mean"), "model"
        predictor = Predictor(model, runtime, config.batch_size)
        probe = FrozenClassifier(predictor, train, multi_label, pool, config.l2)
        score = probe.score(val)
        result = ProbeResult(probe.l2, probe.head.converged, folder.model if folder else None)
        if score:
            result = _with_scores(result, score, probe.knn_metrics(score, config.neighbours))
        if folder:
            tested = score_test_split(sources, config.data, probe.trained_on, probe.measure)
            _save(config, probe, [score, *tested] if score else tested, folder)
    return result


def _with_scores(result: ProbeResult, score: Score, knn: Metrics) -> ProbeResult:
    linear, nearest = score.results, knn.results(score.scored_on)
    values: dict[str, Any] = {"scored_on": score.scored_on, "count": linear["count"], "linear_top1": linear["top1"]}
    for name in ("top1", "top1_low", "top1_high"):
        values |= {name: linear[name], f"knn_{name}": nearest[name]}
    return replace(result, **values)


def _save(config: ProbeConfig, probe: FrozenClassifier, scores: list[Score], folder: RunFolder) -> None:
    train, model = (
        probe.train,
        replace(probe.predictor.model, trained_on=probe.trained_on, held_out=held_out_record(scores)),
    )
    probe.head.put_into(model.network)
    entry = {"stage": "probe", "images": train.count, "steps": 0, "batch_size": train.count, "from_weights": True}
    entry |= {"validation_images": 0, "results": {}} | for_lineage(scores)
    summary = {
        "data": f"{train.name}, {train.count:,} images",
        "model": "{}, frozen, {} x {} px".format(config.model, *model.spec.image_size),
        "penalty": f"{probe.l2:g}",
    }
    report = classifier_report(probe.predictor, train, scores)
    save_results(folder, model, entry, summary, report, probe.unreadable)


def show(config: ProbeConfig, result: ProbeResult) -> None:
    values = asdict(result)
    if config.json:
        print(json.dumps(values, default=str))
    elif result.scored_on:
        rows = {"linear": "top1", "kNN": "knn_top1"}
        show_table(["probe", "top1 (95% interval)"], [(row, with_interval(values, name)) for row, name in rows.items()])
        print(f"On {result.count:,} {SCORED_ON[result.scored_on]}. The linear probe's --l2 is {result.l2:g}.")


probe = Command("probe", ProbeConfig, run, show)
