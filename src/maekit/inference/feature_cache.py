"""Features by model and image, on disk and within a size limit. Any number of processes may share them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from maekit.common.files import atomic, cache_folder, digest
from maekit.inference.predictor import Output, Predictor
from maekit.models.adapt import head_names
from maekit.models.checkpoint import weights_checksum

_VERSION = 1  # raise it with any change to how an image is decoded or resized
_LIMIT = 10 * 2**30
_FILE_BYTES = 2**25


class FeatureCache:
    """An image is known by its bytes, so a copy in another folder or a part of a set costs nothing."""

    def __init__(self, predictor: Predictor, pool: Output) -> None:
        spec, network = predictor.model.spec, predictor.network
        self.folder = cache_folder("features")
        unread = () if pool == "logits" else head_names(network)  # so a probe shares its encoder's features
        self.prefix = digest(
            _VERSION,
            [spec.architecture, spec.args, asdict(spec.preprocessing), pool, predictor.precision],
            weights_checksum(network, without=unread),
            [getattr(module, "eps", None) for module in network.modules() if hasattr(module, "eps")],
        )

    def read(self, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Places in `keys`, with their features."""
        for file in sorted(self.folder.glob(f"{self.prefix}-*")):
            with suppress(FileNotFoundError, SafetensorError), safe_open(file, "np") as stored:  # evicted, or cut short
                held = stored.get_tensor("keys")
                order = held.argsort()
                rows = order[np.searchsorted(held, keys, sorter=order).clip(max=len(held) - 1)]
                if len(places := np.flatnonzero(held[rows] == keys)):
                    os.utime(file)  # the least recently used go first
                    vectors = stored.get_tensor("vectors")
                    for part in np.array_split(places, 1 + len(places) // len(held)):  # copies may be many
                        yield part, vectors[rows[part]]

    @contextmanager
    def writing(self) -> Iterator[Callable[[np.ndarray, np.ndarray], None]]:
        """What was computed before an interruption is kept too."""
        keys: list[np.ndarray] = []
        vectors: list[np.ndarray] = []

        def flush() -> None:
            if keys:
                self._store(np.concatenate(keys), np.concatenate(vectors))
            keys.clear()
            vectors.clear()

        def write(new_keys: np.ndarray, new_vectors: np.ndarray) -> None:
            keys.append(new_keys)
            vectors.append(new_vectors.copy())  # not a view that holds on to every token
            if len(vectors) * new_vectors.nbytes > _FILE_BYTES:
                flush()

        try:
            yield write
        finally:
            flush()

    def _store(self, keys: np.ndarray, vectors: np.ndarray) -> None:
        with atomic(self.folder / f"{self.prefix}-{digest(keys.tobytes().hex())}") as scratch:
            save_file({"keys": keys, "vectors": vectors}, scratch)
        files = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if entry.is_file():
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        excess = sum(size for _, size, _ in files) - _LIMIT
        for _, size, name in sorted(files):
            if excess > 0:
                (self.folder / name).unlink(missing_ok=True)
                excess -= size
