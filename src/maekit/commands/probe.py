"""The `probe` command: how well frozen features separate the classes."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from maekit.cli.command import Command
from maekit.commands.config import InferenceConfig, model_for
from maekit.common.console import show_table
from maekit.common.errors import MaekitError, require, require_positive
from maekit.common.files import cache_folder
from maekit.data.sources.labels import class_ids
from maekit.data.sources.sources import Sources
from maekit.inference.predictor import Pooling, Predictor
from maekit.inference.probes import extract_features, knn_predictions, linear_predictions
from maekit.runtime.devices import single_process


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(InferenceConfig):
    """Score a model's frozen features with a linear classifier and with nearest neighbours."""

    val: str | None = None
    """Images to score on. By default the source's validation split, or a tenth of each class."""
    pool: Pooling = "model"
    """`model` is what the model's own head would read, and `mean` averages the patch tokens."""
    neighbours: int = 20
    """How many nearest neighbours vote."""
    l2: float = 1.0
    """The linear probe's penalty: 1 / C of scikit-learn's logistic regression, on standardised features."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "neighbours", "l2")


@dataclass(frozen=True)
class ProbeResult:
    count: int
    linear_top1: float
    knn_top1: float


def run(config: ProbeConfig) -> ProbeResult:
    train, val = Sources(config.source).labelled(config.data, config.val)
    if val is None:
        raise MaekitError(f"{train.name} has too few images of each class to hold any out. Give --val.")
    multi_label = train.label_counts.multi_label or val.label_counts.multi_label
    require(not multi_label, "`maekit probe` needs one label per image.")
    classes = list(train.label_counts.classes)
    train_ids, val_ids = (class_ids(source, classes, {}) for source in (train, val))
    with single_process(config, "probe") as runtime, TemporaryDirectory(dir=cache_folder("features")) as scratch:
        predictor = Predictor(model_for(train, config, as_classifier=False), runtime, config.batch_size)
        known = extract_features(predictor, train, train_ids, config.pool, Path(scratch, "train"))
        unknown = extract_features(predictor, val, val_ids, config.pool, Path(scratch, "val"))
        linear = linear_predictions(known, unknown, len(classes), config.l2)
        nearest = knn_predictions(known, unknown, len(classes), config.neighbours)
    count = len(unknown.labels)
    return ProbeResult(count, *(100 * int((ids == unknown.labels).sum()) / count for ids in (linear, nearest)))


def show(config: ProbeConfig, result: ProbeResult) -> None:
    if config.json:
        print(json.dumps(asdict(result)))
    else:
        rows = [("linear", f"{result.linear_top1:.2f}", result.count), ("kNN", f"{result.knn_top1:.2f}", result.count)]
        show_table(["probe", "top1", "images"], rows)


probe = Command("probe", ProbeConfig, run, show)
