"""The `demo` command: the whole pipeline on the embedded digits, offline."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from maekit.cli.command import Command
from maekit.commands.evaluate import evaluate
from maekit.commands.publish import publish
from maekit.commands.shard import shard
from maekit.common.console import say, show_table
from maekit.common.files import write_text
from maekit.common.settings import MAIN
from maekit.data.sources.digits import digits_folder
from maekit.finetune.classify import classify
from maekit.finetune.distill import distill
from maekit.inference.metrics import with_interval
from maekit.pretrain.mae import mae

_LABELS_PER_CLASS = 20


@dataclass(frozen=True, kw_only=True)
class DemoConfig:
    """Pack, pretrain, fine-tune, distil, evaluate and rehearse publishing, on scikit-learn's handwritten digits."""

    out: str = field(default="runs/demo", metadata=MAIN)
    """The folder for its runs."""


def run(config: DemoConfig) -> Path:
    """Returns the student's report."""
    out, digits = Path(config.out).expanduser(), digits_folder()
    shards, labelled, val = (str(path) for path in (out / "shards", out / "labelled.jsonl", digits / "val"))

    _announce("1/6 Pack all the training images")
    shard(data=str(digits / "train"), out=shards)
    _announce("2/6 Pretrain a ViT on them, without labels")
    encoder = mae(config="digits", data=shards, out=str(out / "mae"))
    _announce(f"3/6 Fine-tune it on {_LABELS_PER_CLASS} labelled images of each digit")
    _list_some(digits / "train", Path(labelled))
    teacher = classify(config="digits", init=str(encoder.path), data=labelled, val=val, out=str(out / "classify"))
    _announce("4/6 Distil it into a smaller student, with the unlabelled images too")
    student = distill(
        config="digits", teacher=str(teacher.path), data=labelled, unlabeled=shards, val=val, out=str(out / "distill")
    )
    _announce("5/6 Evaluate both")
    runs = {"fine-tuned ViT": teacher, "distilled student": student}
    scores = {name: evaluate(model=str(folder.path), data=val) for name, folder in runs.items()}
    _announce("6/6 Rehearse publishing the student")
    publish(model=str(student.path), repo="your-name/digits", dry_run=True)

    say("")
    show_table(
        ["model", "top1", "images", "folder"],
        [(n, with_interval(s.results()), s.count, runs[n].model) for n, s in scores.items()],
    )
    print(f"Report: {student.report}")
    return student.report


def _announce(text: str) -> None:
    say("")
    say(f"== {text}")


def _list_some(images: Path, table: Path) -> None:
    """A table, as copies of the images could be taken for the user's own data."""
    files = [file for folder in sorted(images.iterdir()) for file in sorted(folder.iterdir())[:_LABELS_PER_CLASS]]
    write_text(table, "".join(json.dumps({"file_name": str(file), "label": file.parent.name}) + "\n" for file in files))


demo = Command("demo", DemoConfig, run)
