"""How a model's input is made from an image. It is stored with the model, and everything that feeds one reads it."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from maekit.data.images.geometry import Size

Range = tuple[float, float]  # the values that become 0 and 1


@dataclass(frozen=True)
class Preprocessing:
    """Scale each channel's range to 0 to 1, resize, subtract the mean and divide by the deviation."""

    size: Size
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    value_range: tuple[Range, ...] | None = None  # without one, pixels are the 8 bits that a viewer shows
    crop_pct: float = 0.875  # the share of each side that is kept
    squash: bool = False  # whether resizing changes the image's shape to the input's
    interpolation: str = "bicubic"

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def is_8_bit_rgb(self) -> bool:
        return self.channels == 3 and self.value_range is None

    @property
    def shown_bands(self) -> tuple[int, int, int]:
        """The channels that pictures show as red, green and blue. Of ten or more, those of Sentinel-2."""
        return (3, 2, 1) if self.channels >= 10 else (0, min(1, self.channels - 1), 2 if self.channels > 2 else 0)

    def with_channels(self, count: int) -> Self:
        if count == self.channels:
            return self
        return replace(self, mean=(fmean(self.mean),) * count, std=(fmean(self.std),) * count, value_range=None)

    def to_metadata(self) -> dict[str, Any]:
        """As an ONNX file states it."""
        return {
            "image_size": self.size,
            "crop_pct": self.crop_pct,
            "crop_mode": "squash" if self.squash else "center",
            "interpolation": self.interpolation,
            **({"value_range": self.value_range} if self.value_range else {"scale": 1 / 255}),
            "mean": self.mean,
            "std": self.std,
        }

    @classmethod
    def from_metadata(cls, stated: dict[str, Any]) -> Self:
        value_range = tuple((low, high) for low, high in stated.get("value_range", ())) or None
        size, mean, std = (tuple(stated[name]) for name in ("image_size", "mean", "std"))
        return cls(
            size, mean, std, value_range, stated["crop_pct"], stated["crop_mode"] == "squash", stated["interpolation"]
        )

    def describe(self) -> str:
        parts = [f"{self.channels} channel(s)", describe_range(self.value_range) if self.value_range else "8 bits"]
        if self.squash and self.crop_pct == 1:
            parts.append("the whole image")
        if self.channels not in (1, 3):
            parts.append("pictures show bands {}, {} and {}".format(*(band + 1 for band in self.shown_bands)))
        return "; ".join(parts)


def describe_range(ranges: tuple[Range, ...]) -> str:
    return "values " + ", ".join(
        f"{low:.6g} to {high:.6g}" for low, high in (ranges if len(set(ranges)) > 1 else ranges[:1])
    )
