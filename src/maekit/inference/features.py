"""A frozen model's features for a source. They stay on disk, and each image's are computed once."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from maekit.common.errors import MaekitError, abridged, require
from maekit.common.files import cache_folder
from maekit.data.sources.content import stored_checksums
from maekit.data.sources.labels import class_ids
from maekit.data.sources.source import Source
from maekit.inference.feature_cache import FeatureCache
from maekit.inference.predictor import Output, Predictor
from maekit.models.spec import ModelSpec

_CHUNK = 4096
SCORES_AT_ONCE = 2**22
_VALUES_IN_MEMORY = 2**24


@dataclass(frozen=True)
class Chunk:
    vectors: Tensor  # (images, width)
    targets: Tensor  # (images, classes), true for an image's labels
    positions: Tensor  # in the source, on the host


@dataclass(frozen=True)
class Features:
    """Some images of a source."""

    file: IO[bytes]  # a row of floats for each position in the source
    width: int
    labels: csr_array  # likewise, with a column for each class
    positions: np.ndarray
    device: torch.device

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def class_count(self) -> int:
        return self.labels.shape[1]

    def select(self, chosen: np.ndarray) -> Self:
        """The images that a mask over the whole source picks."""
        return replace(self, positions=self.positions[chosen[self.positions]])

    def vectors(self, positions: np.ndarray) -> Tensor:
        """Mapped anew for each chunk, so that the pages do not add up in memory."""
        parts = [np.empty((0, self.width), np.float32)]
        parts += [_mapped(self.file, self.width)[positions[i : i + _CHUNK]] for i in range(0, len(positions), _CHUNK)]
        return torch.from_numpy(np.concatenate(parts)).to(self.device, non_blocking=True)

    def chunks(self) -> Iterator[Chunk]:
        is_small = len(self) * (self.width + self.class_count) <= _VALUES_IN_MEMORY
        return iter(self._kept_chunks) if is_small else self._read_chunks()

    @cached_property
    def _kept_chunks(self) -> list[Chunk]:
        return list(self._read_chunks())

    def _read_chunks(self) -> Iterator[Chunk]:
        size = max(1, min(_CHUNK, SCORES_AT_ONCE // max(1, self.class_count)))
        for start in range(0, len(self), size):
            positions = self.positions[start : start + size]
            targets = torch.from_numpy(self.labels[positions].toarray()).to(self.device)
            yield Chunk(self.vectors(positions), targets, torch.from_numpy(positions))


def features_of(predictor: Predictor, source: Source, pool: Output = "model", *, passing: bool = False) -> Features:
    """Of every image that can be read. This process does all the work, whatever the others do.

    Those of `passing` weights, as in the middle of a run, are computed in silence and not cached.
    """
    cache = FeatureCache(predictor, pool)
    keys = stored_checksums(source)
    file = tempfile.TemporaryFile(dir=cache_folder("features"))  # noqa: SIM115 - it lasts as long as the features
    found = np.zeros(source.count, bool)
    width = 0

    def keep(positions: np.ndarray, vectors: np.ndarray) -> None:
        nonlocal width
        if not width:
            width = vectors.shape[1]
            file.truncate(source.count * width * vectors.itemsize)
        _mapped(file, width)[positions] = vectors
        found[positions] = True

    for positions, vectors in cache.read(keys):
        keep(positions, vectors)
    missing = np.flatnonzero(~found)
    predictor.unreadable = {}
    title = None if passing else "features"
    if len(missing):
        with cache.writing() as write:
            for batch in predictor.batches(source.select(~found), title, part_of=source.count):
                vectors = predictor.pooled(batch.images, pool).cpu().numpy()
                require(np.isfinite(vectors).all(), "The model's features are not finite. Try --precision fp32.")
                positions = missing[batch.seeds.numpy()]
                keep(positions, vectors)
                if not passing:
                    write(keys[positions], vectors)
    require(found.any(), f"No image of {source.name} can be read: {abridged(predictor.unreadable)}.")
    no_labels = csr_array((source.count, 0), dtype=bool)
    return Features(file, width, no_labels, np.flatnonzero(found), predictor.runtime.device)


def uncached_count(predictor: Predictor, source: Source, pool: Output = "model") -> int:
    found = np.zeros(source.count, bool)
    for positions, _ in FeatureCache(predictor, pool).read(stored_checksums(source)):
        found[positions] = True
    return int((~found).sum())


def labelled_features(predictor: Predictor, source: Source, spec: ModelSpec, pool: Output = "model") -> Features:
    labels = label_matrix(source, spec)  # first, as it refuses unknown classes
    return replace(features_of(predictor, source, pool), labels=labels)


def label_matrix(source: Source, spec: ModelSpec) -> csr_array:
    """A row for each image, and a column for each class of `spec`."""
    ids = class_ids(source, spec.classes, spec.label_aliases())
    cells = np.fromiter(((row, ids[name]) for row, names in enumerate(source.labels()) for name in names), (int, 2))
    return csr_array((np.ones(len(cells), bool), tuple(cells.T)), (source.count, len(spec.classes)))


def share_features(predictor: Predictor, source: Source, pool: Output = "model") -> None:
    """Each process puts a part into the cache, where the first then finds them all if they share one."""
    runtime = predictor.runtime
    if runtime.world_size > 1:
        own = np.arange(source.count) * runtime.world_size // source.count == runtime.rank
        if own.any():
            with suppress(MaekitError):  # the first process meets the same fault, and reports it to all
                features_of(predictor, source.select(own), pool)
        runtime.gather(None)


def _mapped(file: IO[bytes], width: int) -> np.ndarray:
    return np.memmap(file, np.float32, "r+").reshape(-1, width)
