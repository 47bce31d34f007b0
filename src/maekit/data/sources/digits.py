"""The embedded data: scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998)."""

from pathlib import Path

from filelock import FileLock
from PIL import Image

from maekit.common.files import atomic, cache_folder

DIGITS = "digits"
_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def digits_folder() -> Path:
    """The 1,797 digits as 16-pixel PNGs in class folders, every fifth under `val/` and the rest under `train/`."""
    folder = cache_folder("embedded") / DIGITS
    with FileLock(cache_folder("locks") / DIGITS):
        if not folder.exists():
            with atomic(folder, durable=False) as scratch:
                _write(scratch)
    return folder


def _write(root: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        file = root / ("train" if number % 5 else "val") / _NAMES[label] / f"{number:04}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype("uint8")).resize((16, 16), Image.Resampling.BICUBIC).save(file)
