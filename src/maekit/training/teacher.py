"""The frozen teacher. It stays outside the objective, so it is never trained, shared or saved."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.common.errors import abridged, require
from maekit.data.augment.augmenter import Normaliser
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.sources.labels import match_classes
from maekit.data.sources.source import Source
from maekit.inference.features import features_of, share_features, uncached_count
from maekit.inference.logistic import LinearHead
from maekit.inference.predictor import Output, Predictor
from maekit.models.adapt import with_preprocessing
from maekit.models.checkpoint import weights_checksum
from maekit.models.spec import Model, heads
from maekit.runtime.devices import Runtime


class Teacher:
    """A classifier that scores the student's views."""

    def __init__(self, model: Model, classes: Sequence[str], student: Preprocessing, runtime: Runtime) -> None:
        """It keeps its own size, normalisation and any value range, and takes the student's channels."""
        own = model.spec.preprocessing.with_channels(student.channels)
        own = replace(own, value_range=student.value_range and (own.value_range or student.value_range))
        self.predictor = Predictor(with_preprocessing(model, own), runtime)
        self.rescale = None
        if student.value_range and own.value_range != student.value_range:
            ranges = torch.tensor([student.value_range, own.value_range], device=runtime.device)
            (low, high), (own_low, own_high) = ranges.permute(0, 2, 1)[..., None, None]
            self.rescale = (high - low) / (own_high - own_low), 255 * (low - own_low) / (own_high - own_low)
        self.student_input = Normaliser(student.mean, student.std, runtime.device)
        self._cached: Output = "model" if len(heads(model.network)) == 1 else "logits"  # DeiT's heads read a token each
        self.checksum = weights_checksum(model.network)
        self.order = torch.tensor(aligned_classes(model, classes), device=runtime.device)

    def seconds_for(self, source: Source) -> float:
        """About how long `logits_of` would take on one device."""
        return uncached_count(self.predictor, source, self._cached) / self.predictor.speed()

    def logits_of(self, source: Source) -> Callable[[list[int]], Tensor]:
        """A function of positions in the source. It runs on the centre of each image that the cache lacks."""
        network, pool = self.predictor.network, self._cached
        share_features(self.predictor, source, pool)
        features = features_of(self.predictor, source, pool)

        @torch.no_grad()
        def logits(positions: list[int]) -> Tensor:
            vectors = features.vectors(np.array(positions))
            return (vectors if pool == "logits" else LinearHead.of(network)(vectors))[:, self.order]

        return logits

    def __call__(self, images: Tensor) -> Tensor:
        """Logits in the student's class order, for the student's view at the teacher's size and normalisation."""
        size = self.predictor.model.spec.image_size
        logits = []
        for pixels in self.student_input.undo(images).split(self.predictor.batch_size):
            if self.rescale:
                pixels = (pixels * self.rescale[0] + self.rescale[1]).clamp(0, 255)
            if pixels.shape[2:] != size:
                pixels = F.interpolate(pixels, size, mode="bilinear", antialias=pixels.shape[2] > size[0])
            logits.append(self.predictor.quick_logits(self.predictor.normaliser(pixels)))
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
        f"The teacher has other classes than the data. Only in the data: {abridged(only_data) or 'none'}. "
        f"Only in the teacher: {abridged(only_teacher) or 'none'}. Fine-tune the teacher on these classes first.",
    )
    return [ids[name] for name in classes]
