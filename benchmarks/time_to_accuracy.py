"""How soon maekit reaches the accuracy of the tuned peer, on CIFAR-10 with 5,000 labels and no outside weights."""

import json
import os
import statistics
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import maekit
from benchmarks import small_cnn
from benchmarks.cifar import prepare
from benchmarks.peer_search import Attempt, PeerSearch
from benchmarks.race import command_seconds, own_process
from maekit.common.console import say, show_table
from maekit.runtime.host import keeping_freed_memory

Point = tuple[float, float]  # seconds, and top-1 on val/


def main(cifar: Path, out: Path = Path("runs/cifar"), minutes: float = 40, seeds: int = 3) -> None:
    """Search for the peer's best result, then time maekit's shipped recipes. Finished runs are reused.

    Args:
        cifar: A folder with train/ and val/ class folders.
        out: Where the runs and the plot go.
        minutes: The time of the peer's final run. Its search takes longer than that again.
        seeds: How many times to run the tiny32_fast recipes.
    """
    prepare(cifar, out)
    with own_process() as process:  # the peer changes timm's global settings
        best, encoder, peer = process.submit(_peer, cifar, out, 60 * minutes).result()
    fast = [pipeline(out, "tiny32_fast", seed) for seed in range(seeds)]
    ours = {
        "tiny32_fast, mean": (statistics.mean(s for s, _ in fast), statistics.mean(top1 for _, top1 in fast)),
        "tiny32": pipeline(out, "tiny32", 0),
    }
    rows = {f"peer: {attempt}": (attempt.seconds, top1) for attempt, top1 in peer.items()}
    rows |= {f"tiny32_fast, seed {seed}": point for seed, point in enumerate(fast)} | ours
    cnn = _cnn(out, [seconds for seconds, _ in ours.values()])
    rows |= {f"{name}, {seconds:.0f} s": (seconds, top1) for name, points in cnn.items() for seconds, top1 in points}
    _show("pretraining and fine-tuning", (best.seconds, peer[best]), rows)
    longer = finetuned(out, "tiny32_long", 0, encoder, "peer")
    rows = {"timm": (best.finetuning_seconds, peer[best]), "tiny32_long": longer}
    _show("fine-tuning the peer's encoder", rows["timm"], rows)
    _plot([(attempt.seconds, top1) for attempt, top1 in peer.items()], cnn, ours, fast, out / "time_to_accuracy.png")


def _peer(cifar: Path, out: Path, seconds: float) -> tuple[Attempt, Path, dict[Attempt, float]]:
    """Its best attempt, that one's encoder, and the score of the best attempt of each length."""
    with keeping_freed_memory():
        peer = PeerSearch(cifar, out)
        best = peer.search(seconds)
    by_length = {attempt.seconds: attempt for attempt in sorted(peer.tried, key=peer.tried.__getitem__)}
    by_length[best.seconds] = best  # of equal scores
    return best, peer.encoder(best), {by_length[n]: peer.top1(by_length[n], "val") for n in sorted(by_length)}


def _cnn(out: Path, times: list[float]) -> dict[str, list[Point]]:
    """The tuned small CNN, for as long as each of our pipelines."""
    folders = small_cnn.Folders(out / "labelled", out / "unlabelled", out / "tuning", out / "val")
    peer = small_cnn.Tuned(folders, out / "cnn", (32,), min(times) / 60)
    return {
        name: [(seconds, peer.test_top1(seconds / 60, self_trained)) for seconds in times]
        for name, self_trained in (("a small CNN", False), ("the CNN, self-trained", True))
    }


def pipeline(out: Path, recipe: str, seed: int) -> Point:
    encoder = out / "ours" / f"mae_{recipe}_{seed}"
    pretraining = _timed("mae", recipe, seed, encoder, "--data", out / "shards")
    finetuning, top1 = finetuned(out, recipe, seed, encoder, "classify")
    return pretraining + finetuning, top1


def finetuned(out: Path, recipe: str, seed: int, encoder: Path, name: str) -> Point:
    run = out / "ours" / f"{name}_{recipe}_{seed}"
    seconds = _timed("classify", recipe, seed, run, "--init", encoder, "--data", out / "labelled", "--val_share", 0)
    return seconds, maekit.evaluate(model=run, data=out / "val").top1


def _timed(stage: str, recipe: str, seed: int, run: Path, *flags: object) -> float:
    """The whole command, with start-up, compilation from an empty cache, and the report."""
    if not (record := run / "command_seconds.json").exists():
        say(f"Running {run.name}")
        assert not run.exists(), f"{run} was interrupted, so its time is unknown. Delete it."
        with tempfile.TemporaryDirectory() as cache:
            command = ("-m", "maekit", stage, "--config", recipe, "--seed", seed, "--out", run, *flags)
            record.write_text(
                json.dumps(command_seconds(*command, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}))
            )
    return json.loads(record.read_text())


def _show(title: str, target: Point, points: dict[str, Point]) -> None:
    rows = [
        (name, f"{seconds:.0f}", f"{top1:.2f}", f"{target[0] / seconds:.1f}x" if top1 >= target[1] else "not reached")
        for name, (seconds, top1) in points.items()
    ]
    show_table([title, "seconds", "top1", "sooner"], rows)


def _plot(
    peer: list[Point], cnn: dict[str, list[Point]], ours: dict[str, Point], seeds: list[Point], file: Path
) -> None:
    def in_minutes(points: list[Point]) -> tuple[list[float], list[float]]:
        return [seconds / 60 for seconds, _ in points], [top1 for _, top1 in points]

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*in_minutes(list(ours.values())), "o-", color="C0", label="maekit")
    axes.plot(*in_minutes(seeds), "_", color="C0")
    axes.plot(*in_minutes(peer), "s-", color="C1", label="transformers and timm, tuned")
    for name, points in cnn.items():
        axes.plot(*in_minutes(points), "^--", label=name, color="C3" if "self" in name else "C2")
    axes.axhline(max(top1 for _, top1 in peer), color="C1", linestyle=":", linewidth=1)
    for name, (seconds, top1) in ours.items():
        axes.annotate(name.partition(",")[0], (seconds / 60, top1), xytext=(-30, 9), textcoords="offset points")
    axes.set(xlabel="Minutes of pretraining and fine-tuning", ylabel="Top-1 on CIFAR-10, %", xlim=0)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(file, dpi=110)
