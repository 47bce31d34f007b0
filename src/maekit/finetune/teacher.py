"""The frozen teacher and the cache of its outputs. Both stay outside the objective, so are never trained or saved."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.apply.inference import Inference
from maekit.batch import Batch
from maekit.data.augment import Normaliser
from maekit.data.labels import match_classes
from maekit.engine.devices import Runtime
from maekit.errors import require, some
from maekit.models.spec import Model

_CHECK_SALT = np.uint32(0x9E3779B9)


@dataclass(frozen=True)
class CacheConfig:
    """Keeping the teacher's outputs, to reuse in later epochs and for later students."""

    views: int | None = None
    """How many epochs of different views to make. Later epochs replay them. By default there is no cache."""
    top_k: int = 10
    """How many of the teacher's scores to keep per view. The other classes share what is left."""
    folder: str | None = None
    """By default, maekit's cache folder."""

    def __post_init__(self) -> None:
        require((self.views is None or self.views > 0) and self.top_k > 0, "--cache settings must be positive.")


class Teacher:
    def __init__(self, model: Model, classes: Sequence[str], student_input: Normaliser, runtime: Runtime) -> None:
        self.inference, self.student_input = Inference(model, runtime), student_input
        self.order = torch.tensor(aligned_classes(model, classes), device=runtime.device)

    def __call__(self, images: Tensor) -> Tensor:
        """Logits in the student's class order, for the student's view at the teacher's size and normalisation."""
        pixels, size = self.student_input.undo(images), self.inference.model.spec.image_size
        logits = []
        for part in pixels.split(self.inference.batch_size):
            if part.shape[2:] != size:
                part = F.interpolate(part, size, mode="bilinear", antialias=part.shape[2] > size[0])
            logits.append(self.inference.logits(self.inference.normaliser(part)))
        return torch.cat(logits)[:, self.order]


def aligned_classes(teacher: Model, classes: Sequence[str]) -> list[int]:
    """The teacher's id for each of the student's classes."""
    known = teacher.spec.classes
    if tuple(classes) == known:
        return list(range(len(known)))
    ids = match_classes(classes, known, teacher.spec.label_aliases())
    used = set(ids.values())
    only_data = [name for name in classes if name not in ids]
    only_teacher = [name for index, name in enumerate(known) if index not in used]
    require(
        not only_data and not only_teacher,
        f"The teacher has other classes than the data. Only in the data: {some(only_data) or 'none'}. "
        f"Only in the teacher: {some(only_teacher) or 'none'}. Fine-tune the teacher on these classes first.",
    )
    return [ids[name] for name in classes]


class OutputCache:
    """One fixed-size record per row of each replayed step, in one file that any number of processes may fill.

    Each record carries a checksum, so one that is missing or half written is simply computed again.
    """

    def __init__(self, file: Path, batch_size: int, class_count: int, top_k: int) -> None:
        self.file, self.batch_size, self.class_count = file, batch_size, class_count
        self.top_k = min(top_k, class_count)
        self._width = 2 * self.top_k + 2  # 32-bit words: class ids, their logits, the others' logit, a checksum
        self.hits = self.misses = 0
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()

    def read(self, batch: Batch) -> Tensor | None:
        size = len(batch) * self._width * 4
        with self.file.open("rb") as file:
            stored = os.pread(file.fileno(), size, self._offset(batch)).ljust(size, b"\0")
        records = np.frombuffer(stored, np.uint32).reshape(len(batch), -1)
        if (records[:, -1] != self._checksums(records[:, :-1])).any():
            self.misses += 1
            return None
        self.hits += 1
        return self._expand(records, batch.images.device)

    def write(self, batch: Batch, logits: Tensor) -> Tensor:
        """Returns what a later `read` will, so a run is the same whether it fills the cache or finds it full."""
        values, ids = logits.topk(self.top_k)
        others = values[:, -1:]
        if self.top_k < self.class_count:  # one logit for all the others, that leaves the softmax of the kept as it is
            others = logits.scatter(1, ids, -math.inf).logsumexp(1, keepdim=True) - math.log(
                self.class_count - self.top_k
            )
        words = torch.cat([ids.int(), torch.cat([values, others], dim=1).view(torch.int32)], dim=1).cpu().numpy()
        records = np.column_stack([words.view(np.uint32), self._checksums(words.view(np.uint32))])
        with self.file.open("r+b") as file:
            os.pwrite(file.fileno(), records.tobytes(), self._offset(batch))
        return self._expand(records, logits.device)

    def _offset(self, batch: Batch) -> int:
        return (batch.step * self.batch_size + batch.first_row) * self._width * 4

    def _checksums(self, words: np.ndarray) -> np.ndarray:
        weights = 2 * np.arange(words.shape[1], dtype=np.uint32) + 1
        return (words * weights).sum(axis=1, dtype=np.uint32) ^ _CHECK_SALT

    def _expand(self, records: np.ndarray, device: torch.device) -> Tensor:
        words = torch.from_numpy(records.view(np.int32).copy()).to(device, non_blocking=True)
        ids, logits = words[:, : self.top_k].long(), words[:, self.top_k : -1].view(torch.float32)
        return logits[:, -1:].expand(-1, self.class_count).scatter(1, ids, logits[:, :-1])
