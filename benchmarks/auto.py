"""`maekit auto` on the real sets, beside timm's fine-tune of its student, with and without lightly-train first."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.real_sets import (
    DINOV2,
    HONESTY,
    SETS,
    VIT_TINY,
    Peer,
    honesty,
    lightly_encoder,
    show_with_means,
    timed_once,
)

_LIGHTLY_MINUTES = 28  # of the peer's 30. Its fine-tune has the rest
_OURS, _TIMM, _LIGHTLY = "maekit auto", "timm, tuned", "lightly-train, then timm"


def main(
    sets: Path,
    out: Path,
    model: str = VIT_TINY,
    teacher: str = DINOV2,
    size: int = 224,
    names: tuple[str, ...] = SETS,
    draws: int = 3,
    minutes: float = 10,
    lightly: Path | None = None,
) -> None:
    """Whole commands from an empty cache. Finished runs in `out` are reused.

    Args:
        size: Of the peer's images. `auto` chooses its own.
        lightly: The Python of an environment that has lightly-train. One run on each set serves every draw.
    """
    rows, scores = [], {}
    for name in names:
        data = sets / name
        peers = {_TIMM: Peer(data, model, size, out)}
        if lightly:
            encoder = lightly_encoder(lightly, model, teacher, data, _LIGHTLY_MINUTES, out)
            peers[_LIGHTLY] = Peer(data, str(encoder), size, out)
        for draw in range(draws):
            folder = out / "auto" / f"{Path(model).name}-{minutes:g}-{name}-{draw}"
            images = {"data": data / f"labelled_{draw}", "unlabeled": data / "photos"}
            taken = timed_once("auto", folder, **images, student=model, teacher=teacher, minutes=minutes)
            *stated, ours = honesty(folder / "model", data)
            theirs = {title: peer.test_top1(draw) for title, peer in peers.items()}
            fewer_errors = 100 * (1 - (100 - ours) / max(1e-9, 100 - max(theirs.values())))
            rows.append((f"{name} {draw}", taken, *stated, ours, *theirs.values(), fewer_errors))
            for title, top1 in ({_OURS: ours} | theirs).items():
                scores.setdefault(title, {}).setdefault(name, []).append(top1)
    plot(scores, out / "auto.png")
    show_with_means(["auto", "minutes", *HONESTY, *peers, "fewer errors, %"], rows)


def plot(scores: dict[str, dict[str, list[float]]], file: Path) -> None:
    """`scores` has each draw's top-1, by method and set."""
    figure = Figure(figsize=(6.4, 2.6), layout="constrained")
    axes, names, width = figure.subplots(), list(scores[_OURS]), 0.8 / len(scores)
    for number, (title, by_set) in enumerate(scores.items()):
        places = [names.index(name) + number * width for name in by_set]
        bars = axes.bar(places, [100 - fmean(top1) for top1 in by_set.values()], width, label=title)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks([place + 0.4 - width / 2 for place in range(len(names))], names)
    axes.set_ylabel("Errors on test images, %")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)
