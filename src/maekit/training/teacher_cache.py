"""Keeping the teacher's outputs, for later epochs and later students."""

import math
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from maekit.common.errors import require
from maekit.common.files import cache_folder, digest
from maekit.common.settings import EXECUTION
from maekit.data.batch import Batch
from maekit.training.method import Method
from maekit.training.microbatches import keeps_pairs
from maekit.training.teacher import Teacher

_CACHE_VERSION = 3  # raise it with any change to sample order, crops or augmentation
_CHECK_SALT = np.uint32(0x9E3779B9)


@dataclass(frozen=True)
class CacheConfig:
    """Keeping the teacher's outputs, to reuse in later epochs and for later students."""

    views: int | None = None
    """How many epochs of different views to make. Later epochs replay them. By default there is no cache."""
    top_k: int = 10
    """How many of the teacher's scores to keep per view. The other classes share what is left."""
    folder: str | None = field(default=None, metadata=EXECUTION)
    """Where to keep the cache. By default, in maekit's cache folder."""

    def __post_init__(self) -> None:
        require((self.views is None or self.views > 0) and self.top_k > 0, "--cache settings must be positive.")


class OutputCache:
    """One fixed-size record per row of each replayed step, in one file that any number of processes may fill.

    Each record carries a checksum, so one that is missing or half written is simply computed again.
    """

    def __init__(self, file: Path, batch_size: int, class_count: int, top_k: int) -> None:
        self.file, self.batch_size, self.class_count = file, batch_size, class_count
        self.top_k = min(top_k, class_count)
        self._width = 2 * self.top_k + 2  # 32-bit words: class ids, their logits, the others' logit, a checksum
        self.hits = self.misses = 0
        self._arriving: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()  # offset, words, their arrival
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()

    def read(self, batch: Batch) -> Tensor | None:
        self.store_arrived()
        size = len(batch) * self._width * 4
        with self.file.open("rb") as file:
            stored = os.pread(file.fileno(), size, self._offset(batch)).ljust(size, b"\0")
        records = np.frombuffer(stored, np.uint32).reshape(len(batch), -1)
        if (records[:, -1] != self._checksums(records[:, :-1])).any():
            self.misses += 1
            return None
        self.hits += 1
        return self._expand(
            torch.from_numpy(records.view(np.int32)[:, :-1].copy()).to(batch.images.device, non_blocking=True)
        )

    def write(self, batch: Batch, logits: Tensor) -> Tensor:
        """Returns what a later `read` will, so a run is the same whether it fills the cache or finds it full."""
        values, ids = logits.topk(self.top_k)
        others = values[:, -1:]
        if self.top_k < self.class_count:  # one logit for all the others, that leaves the softmax of the kept as it is
            others = logits.scatter(1, ids, -math.inf).logsumexp(1, keepdim=True) - math.log(
                self.class_count - self.top_k
            )
        words = torch.cat([ids.int(), torch.cat([values, others], dim=1).view(torch.int32)], dim=1)
        on_host = words.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream().record_event() if words.is_cuda else None
        self._arriving.append((self._offset(batch), on_host, arrival))
        self.store_arrived()
        return self._expand(words)

    def store_arrived(self, wait: bool = False) -> None:
        """Write the records that have come from the device, so that no step waits for them."""
        while self._arriving:
            offset, on_host, arrival = self._arriving[0]
            if arrival and wait:
                arrival.synchronize()
            if arrival and not arrival.query():
                return
            words = on_host.numpy().view(np.uint32)
            with self.file.open("r+b") as file:
                os.pwrite(file.fileno(), np.column_stack([words, self._checksums(words)]).tobytes(), offset)
            self._arriving.popleft()

    def _offset(self, batch: Batch) -> int:
        return (batch.step * self.batch_size + batch.first_row) * self._width * 4

    def _checksums(self, words: np.ndarray) -> np.ndarray:
        weights = 2 * np.arange(words.shape[1], dtype=np.uint32) + 1
        return (words * weights).sum(axis=1, dtype=np.uint32) ^ _CHECK_SALT

    def _expand(self, words: Tensor) -> Tensor:
        ids, logits = words[:, : self.top_k].long(), words[:, self.top_k :].view(torch.float32)
        return logits[:, -1:].expand(-1, self.class_count).scatter(1, ids, logits[:, :-1])


def open_cache(method: Method, cache: CacheConfig, teachers: Sequence[Teacher]) -> OutputCache:
    """The key holds all that decides the teacher's outputs, and nothing of the student but its input."""
    config, runtime, spec = method.config, method.runtime, method.objective.spec
    resized = config.early_sizes and spec.takes_any_size
    require(not resized, "--cache.views replays whole views, so it cannot be used with --early_sizes.")
    batch_size = sum(sampler.rows for sampler in method.samplers)
    class_count = len(spec.classes)
    specs = [teacher.predictor.model.spec for teacher in teachers]
    key = digest(
        _CACHE_VERSION,
        [(teacher.checksum, teacher.order.tolist()) for teacher in teachers],
        [(each.architecture, each.args, asdict(each.preprocessing), runtime.precision) for each in specs],
        [(s.source.fingerprint, s.source.modified, s.rows, s.order.lanes) for s in method.samplers],
        [config.seed, asdict(config.crop), asdict(method.augment), asdict(spec.preprocessing)],
        [cache.top_k, keeps_pairs(batch_size, runtime.world_size, config.device_batch_size)],
    )
    folder = Path(cache.folder).expanduser() if cache.folder else cache_folder("teachers")
    # A multi-label teacher may be sure of any number of classes, so all its scores are kept.
    return OutputCache(folder / f"{key}.bin", batch_size, class_count, class_count if spec.multi_label else cache.top_k)
