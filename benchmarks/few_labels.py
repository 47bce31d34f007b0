"""A few labels and published weights: accuracy, the honesty of the stated scores, and the choice of what to label."""

import csv
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow.parquet as parquet
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import maekit
from benchmarks.race import command_seconds
from benchmarks.real_sets import (
    DINOV2,
    HONESTY,
    SETS,
    VIT_TINY,
    Peer,
    as_flags,
    empty_cache,
    honesty,
    show_with_means,
)
from maekit.common.console import show_table

_CHANGED_SHARE = 0.05


def classify(
    sets: Path, out: Path, model: str = VIT_TINY, size: int = 128, names: tuple[str, ...] = SETS, draws: int = 3
) -> None:
    """Accuracy and stated scores of `classify --init` with its defaults, beside a timm fine-tune tuned for each set."""
    rows = []
    for name in names:
        peer = Peer(sets / name, model, size, out)
        for draw in range(draws):
            folder = out / "classify" / f"{Path(model).name}-{size}-{name}-{draw}"
            run = maekit.classify(init=model, data=sets / name / f"labelled_{draw}", image_size=size, out=folder)
            rows.append((f"{name} {draw}", *honesty(run.model, sets / name), peer.test_top1(draw)))
    show_with_means(["classify", *HONESTY, "timm's test"], rows)


def classify_time(sets: Path, out: Path, model: str = VIT_TINY, size: int = 128, names: tuple[str, ...] = SETS) -> None:
    """Seconds of whole commands for the first draw. Ours include cross-validation and the report."""
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            flags = {"init": model, "data": sets / name / "labelled_0", "image_size": size, "out": f"{scratch}/run"}
            ours = command_seconds("-m", "maekit", "classify", *as_flags(flags), env=empty_cache(scratch))
            rows.append((name, ours, Peer(sets / name, model, size, out).seconds(Path(scratch))))
    show_with_means(["seconds", "classify", "timm"], rows)


def probe(
    sets: Path, out: Path, model: str = VIT_TINY, size: int = 128, names: tuple[str, ...] = SETS, draws: int = 3
) -> None:
    """`probe --out`, beside scikit-learn's grid search on the same features."""
    rows = []
    for name in names:
        folder = out / "probe" / f"{Path(model).name}-{size}-{name}"
        test = _embedded(model, size, sets / name / "test", folder / "test.parquet")
        for draw in range(draws):
            data = sets / name / f"labelled_{draw}"
            saved = maekit.probe(model=model, data=data, image_size=size, out=folder / str(draw)).model
            pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
            search = GridSearchCV(pipeline, {"logisticregression__C": np.logspace(-3, 2, 6)})
            search.fit(*_embedded(model, size, data, folder / f"{draw}.parquet"))
            rows.append((f"{name} {draw}", *honesty(saved, sets / name), 100 * search.score(*test)))
    show_with_means(["probe", *HONESTY, "scikit-learn's test"], rows)


def probe_time(sets: Path, model: str = DINOV2, name: str = "clothing") -> None:
    """Seconds of the same whole command twice, from an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = as_flags({"model": model, "data": sets / name / "labelled_more", "val": sets / name / "tuning"})
        first, second = (command_seconds("-m", "maekit", "probe", *flags, env=empty_cache(scratch)) for _ in range(2))
    show_table(
        ["probe", "first, s", "second, s", "share"], [(name, f"{first:.1f}", f"{second:.1f}", f"{second / first:.0%}")]
    )


def suggest(
    sets: Path,
    model: str = DINOV2,
    size: int = 224,
    names: tuple[str, ...] = ("clothing", "scenes"),
    labels: int = 100,
    split: str = "test",
    draws: int = 10,
) -> None:
    """Probes of chosen labels against random ones, and how many changed labels the doubtful rows find."""
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            trial = _Labeller(sets / name, Path(scratch), {"model": model, "image_size": size}, split)
            chosen = [trial.top1(trial.suggested(labels, rounds)) for rounds in (1, 2)]
            random = [fmean(trial.top1(trial.random(count, n)) for n in range(draws)) for count in (labels, 2 * labels)]
            rows.append((name, *chosen, *random, trial.changed_labels_found()))
    columns = [f"{labels} at once", "in two rounds", f"{labels} random", f"{2 * labels} random", "changed labels found"]
    show_with_means(["%", *columns], rows)


class _Labeller:
    """Plays the person, from the set's true labels."""

    def __init__(self, data: Path, scratch: Path, model: dict, split: str) -> None:
        self.data = data
        self.scratch = scratch
        self.model = model
        self.split = split
        self.truth = {file.name: file.parent.name for file in sorted((data / "all_labels").glob("*/*"))}

    def random(self, count: int, seed: int) -> dict[str, str]:
        return {name: self.truth[name] for name in np.random.default_rng(seed).permutation(list(self.truth))[:count]}

    def suggested(self, count: int, rounds: int) -> dict[str, str]:
        labels: dict[str, str] = {}
        for _ in range(rounds):
            data = {"data": self._table(labels)} if labels else {"data": self.data / "photos"}
            labels |= {name: self.truth[name] for name in self._rows("unlabelled", count // rounds, **data)}
        return labels

    def top1(self, labels: dict[str, str]) -> float:
        (self.scratch / "classes.txt").write_text("\n".join(sorted(set(self.truth.values()))))
        source = {"class_names": self.scratch / "classes.txt"}
        return maekit.probe(data=self._table(labels), val=self.data / self.split, source=source, **self.model).top1

    def changed_labels_found(self) -> float:
        generator, classes = np.random.default_rng(0), sorted(set(self.truth.values()))
        picked = self.random(max(1, round(_CHANGED_SHARE * len(self.truth))), 0)
        changed = {name: generator.choice([c for c in classes if c != label]) for name, label in picked.items()}
        doubtful = self._rows("doubtful", len(changed), data=self._table(self.truth | changed))
        return 100 * len(changed.keys() & doubtful) / len(changed)

    def _rows(self, reason: str, count: int, data: Path) -> list[str]:
        flags = {"data": data, "unlabeled": self.data / "photos", "count": count, "out": self.scratch / "rows.csv"}
        with maekit.suggest(**flags, **self.model).open() as file:
            return [Path(row["path"]).name for row in csv.DictReader(file) if row["reason"] == reason]

    def _table(self, labels: dict[str, str]) -> Path:
        rows = (f"{self.data.absolute() / 'photos' / name},{label}\n" for name, label in labels.items())
        (self.scratch / "labels.csv").write_text("path,label\n" + "".join(rows))
        return self.scratch / "labels.csv"


def _embedded(model: str, size: int, data: Path, file: Path) -> tuple[np.ndarray, list[str]]:
    if not file.exists():
        maekit.embed(model=model, data=data, image_size=size, out=file)
    table = parquet.read_table(file).to_pydict()
    return np.array(table["embedding"]), [path.partition("/")[0] for path in table["path"]]
