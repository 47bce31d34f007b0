"""Whether pretraining on your own images pays: against a small CNN, and with a teacher's features as targets."""

from pathlib import Path

import maekit
from benchmarks import small_cnn
from benchmarks.real_sets import DINOV2, SETS, VIT_TINY, lightly_encoder, show_with_means, stated, tested, timed_once

_CNN_SIZES, _CNN_STRENGTHS, _CNN_RATES = (32, 64, 96), (1.0, 0.5), (0.006, 0.012)
_TRIAL_SHARE = 0.1  # of the minutes, for each of the CNN's trials
_LIGHTLY_MINUTES = 30


def from_scratch(
    sets: Path,
    out: Path,
    names: tuple[str, ...] = ("scenes", "clothing"),
    minutes: float = 20,
    backbones: tuple[str, ...] = ("vit", "swin"),
) -> None:
    """`auto --from_scratch` on `labelled_more/`, beside a tuned small CNN at equal time. Finished runs are reused."""
    rows = []
    for name in names:
        data, ours = sets / name, []
        for backbone in backbones:
            folder = out / "from_scratch" / f"{backbone}-{minutes:g}-{name}"
            images = {"data": data / "labelled_more", "unlabeled": data / "photos"}
            taken = timed_once("auto", folder, **images, from_scratch=True, backbone=backbone, minutes=minutes)
            ours += [taken, stated(folder / "model")["top1"], tested(folder / "model", data)["top1"]]
        rows.append((name, *ours, *cnn_top1(data, out, minutes)))
    columns = [f"{backbone}: {column}" for backbone in backbones for column in ("minutes", "stated", "test")]
    show_with_means(["from scratch", *columns, "CNN", "CNN, self-trained"], rows)


def cnn_top1(data: Path, out: Path, minutes: float) -> tuple[float, float]:
    """From the labels alone, and with self-training. Short trials on `tuning/` choose one setting at a time."""

    def top1(split: str, minutes: float, size: int, strength: float, lr: float, self_trained: bool = False) -> float:
        trained = out / "cnn" / f"{data.name}-{minutes:g}-{size}-{strength:g}-{lr:g}-{self_trained}.pt"
        if not trained.exists():
            unlabeled = data / "photos" if self_trained else None
            small_cnn.train(data / "labelled_more", size, minutes, trained, lr, strength, unlabeled)
        return small_cnn.top1(trained, size, data / split)

    grid = {"size": _CNN_SIZES, "strength": _CNN_STRENGTHS, "lr": _CNN_RATES}
    best = {setting: values[0] for setting, values in grid.items()}
    for setting, values in grid.items():
        tried = [best | {setting: value} for value in values]
        best = max(tried, key=lambda settings: top1("tuning", _TRIAL_SHARE * minutes, **settings))
    return top1("test", minutes, **best), top1("test", minutes, **best, self_trained=True)


def taught(
    sets: Path,
    out: Path,
    teacher: str = DINOV2,
    names: tuple[str, ...] = SETS[::2],
    minutes: float = 10,
    lightly: Path | None = None,
) -> None:
    """Linear probes on `labelled_more/`, after `mae` with and without a teacher, and after lightly-train."""
    rows = []
    for name in names:
        data, encoders = sets / name, {}
        for title, flags in {"teacher": {"teacher": teacher}, "pixels": {}}.items():
            encoders[title] = out / "taught" / f"{title}-{minutes:g}-{name}"
            timed_once("mae", encoders[title], data=data / "photos", minutes=minutes, **flags)
        if lightly:
            encoders["lightly-train"] = lightly_encoder(lightly, VIT_TINY, teacher, data, _LIGHTLY_MINUTES, out, False)
        scored = {"data": data / "labelled_more", "val": data / "test"}
        rows.append((name, *(maekit.probe(model=encoder, **scored).top1 for encoder in encoders.values())))
    show_with_means(["linear probe", *encoders], rows)
