"""What a data set's images are like, from a seeded sample: their shapes, their bands and their values."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from maekit.common.errors import UnreadableImage
from maekit.data.images.decode import Header, read_header, read_values
from maekit.data.images.geometry import Size
from maekit.data.images.preprocessing import Range
from maekit.data.images.raster import as_floats, with_bands
from maekit.data.sources.source import Source

_HEADERS, _SHARDS = 32, 4
_PIXELS_PER_IMAGE, _ALL_VALUES = 4096, 2**30
_TAIL = 1e-4  # of the values at each end, which may lie outside the range
_MARGIN = 0.25  # of the range, by which it may grow to take in single pixels
_SMALLEST_STD = 1e-3


class Profile:
    """Headers tell the shapes and bands. Pixels are decoded only if the values are asked for."""

    def __init__(self, source: Source, images: int = 256) -> None:
        self.source = source
        self.images = images
        self._samples: dict[int, np.ndarray] = {}

    @cached_property
    def headers(self) -> list[Header]:
        found = []
        for data in self.files(min(_HEADERS, self.images)):
            with suppress(UnreadableImage):
                found.append(read_header(data))
        return found

    @property
    def bands(self) -> int | None:
        """None if most images are grey or colour pictures of 8 bits."""
        counts = Counter(header.bands for header in self.headers if header.bands)
        if 2 * counts.total() <= len(self.headers):
            return None
        return 3 if counts.keys() == {1, 3} else counts.most_common(1)[0][0]

    def is_much_cropped(self, size: Size) -> bool:
        """Whether a centre crop of that shape hides over half of at least a quarter of the images."""
        ratios = np.array([width / height * size[0] / size[1] for _, (height, width), _ in self.headers])
        return bool(len(ratios)) and bool(np.mean(np.maximum(ratios, 1 / ratios) > 2) >= 0.25)

    def value_range(self, channels: int) -> tuple[Range, ...]:
        return tuple(_range_of(pairs) for pairs in self._sample(channels))

    def viewed_range(self, channels: int) -> tuple[Range, ...]:
        """About the range that a model without one gives to deep images."""
        is_float = bool(np.any(np.nan_to_num(self._sample(channels)) % 1))
        return ((0.0, 1.0 if is_float else 65535.0),) * channels

    def statistics(self, value_range: tuple[Range, ...]) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each band's median and deviation on the scale of 0 to 1. Near zero, low precision keeps the most detail."""
        scaled = [values.clip(0, 1) if len(values) else np.zeros(1) for values in self._scaled(value_range)]
        medians = tuple(round(float(np.median(values)), 6) for values in scaled)
        return medians, tuple(round(max(_SMALLEST_STD, float(values.std())), 6) for values in scaled)

    def is_far_from(self, value_range: tuple[Range, ...]) -> bool:
        """Whether most of a band lies outside its range, or every band fills under a tenth of its own."""
        scaled = [values for values in self._scaled(value_range) if len(values)]
        outside = any(np.mean((values < -0.1) | (values > 1.1)) > 0.5 for values in scaled)
        return outside or (bool(scaled) and all(np.ptp(np.quantile(values, [0.001, 0.999])) < 0.1 for values in scaled))

    def _scaled(self, value_range: tuple[Range, ...]) -> Iterator[np.ndarray]:
        for pairs, (low, high) in zip(self._sample(len(value_range)), value_range, strict=True):
            yield (pairs[0][~np.isnan(pairs[0])] - low) / (high - low)

    def _sample(self, channels: int) -> np.ndarray:
        """(channels, 2, N): random pixels, each with its neighbour. NaN is no data."""
        if channels not in self._samples:
            generator = np.random.default_rng(0)
            found, decoded = [np.empty((channels, 2, 0), np.float32)], 0
            for data in self.files(self.images):
                with suppress(UnreadableImage):
                    values, nodata = read_values(data)
                    _, height, width = values.shape
                    rows, columns = (generator.integers(side, size=_PIXELS_PER_IMAGE) for side in (height, width))
                    beside = np.abs(columns - 1).clip(max=width - 1)
                    found.append(with_bands(as_floats(values[:, [rows, rows], [columns, beside]], nodata), channels))
                    decoded += values.size
                if decoded > _ALL_VALUES:
                    break
            self._samples[channels] = np.concatenate(found, axis=2)
        return self._samples[channels]

    def files(self, count: int) -> Iterator[bytes]:
        """Of remote shards only the first is read, to spare downloads."""
        shards = self.source.shards[:1] if self.source.shards[0].cache_share else self.source.shards
        shards = shards[:: -(-len(shards) // (_SHARDS if self.source.shuffled else _HEADERS))]
        generator = np.random.default_rng(0)
        for shard in shards:
            contents = shard.open()
            for index in generator.choice(shard.count, min(shard.count, -(-count // len(shards))), replace=False):
                with suppress(UnreadableImage):
                    yield contents.read(int(index))


def _range_of(pairs: np.ndarray) -> Range:
    """An extreme counts only if its neighbour is as extreme, which leaves out hot and dead pixels."""
    pairs = pairs[:, ~np.isnan(pairs).any(axis=0)].astype(np.float64)
    if not pairs.size:
        return 0.0, 1.0
    for marker in (pairs.min(), pairs.max()):  # a lone value far from the rest marks no data, or saturation
        rest = pairs[:, (pairs != marker).all(axis=0)]
        if rest.size and np.ptp(rest) and np.abs(rest - marker).min() > 2 * np.ptp(_extremes(rest)):
            pairs = rest
    low, high = _extremes(pairs)
    margin = _MARGIN * (high - low)
    low, high = (float(f"{end:.7g}") for end in (max(pairs.min(), low - margin), min(pairs.max(), high + margin)))
    return (low, high) if low < high else (float(pairs.min()), max(float(pairs.max()), float(pairs.min()) + 1))


def _extremes(pairs: np.ndarray) -> Range:
    low, high = np.quantile(pairs.max(axis=0), _TAIL), np.quantile(pairs.min(axis=0), 1 - _TAIL)
    return float(min(low, high)), float(max(low, high))
