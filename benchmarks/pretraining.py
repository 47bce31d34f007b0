"""Whether pretraining on your own images pays: against a small CNN, and with a teacher's features as targets."""

from pathlib import Path

import maekit
from benchmarks import small_cnn
from benchmarks.real_sets import DINOV2, SETS, VIT_TINY, lightly_encoder, show_with_means, stated, tested, timed_once

_CNN_SIZES = (32, 64)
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
        folders = small_cnn.Folders(*(data / part for part in ("labelled_more", "photos", "tuning", "test")))
        peer = small_cnn.Tuned(folders, out / "cnn" / name, _CNN_SIZES, _TRIAL_SHARE * minutes)
        rows.append((name, *ours, peer.test_top1(minutes, False), peer.test_top1(minutes, True)))
    columns = [f"{backbone}: {column}" for backbone in backbones for column in ("minutes", "stated", "test")]
    show_with_means(["from scratch", *columns, "CNN", "CNN, self-trained"], rows)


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
        for title, flags in {"teacher": {"teacher": teacher}, "pixels": {"config": "taught"}}.items():
            encoders[title] = out / "taught" / f"{title}-{minutes:g}-{name}"
            timed_once("mae", encoders[title], data=data / "photos", minutes=minutes, **flags)
        if lightly:
            encoders["lightly-train"] = lightly_encoder(lightly, VIT_TINY, teacher, data, _LIGHTLY_MINUTES, out, False)
        scored = {"data": data / "labelled_more", "val": data / "test"}
        rows.append((name, *(maekit.probe(model=encoder, **scored).top1 for encoder in encoders.values())))
    show_with_means(["linear probe", *encoders], rows)
