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
from maekit.inference.features import Features, features_of, share_features, uncached_count
from maekit.inference.logistic import LinearHead
from maekit.inference.predictor import Output, Predictor
from maekit.models.adapt import with_preprocessing
from maekit.models.checkpoint import weights_checksum
from maekit.models.spec import Model, heads
from maekit.runtime.devices import Runtime

_SHARE_OF_MINUTES = 0.7  # that a teacher's one pass may take


class FrozenModel:
    """A model that runs once on the centre of each image. The feature cache keeps what it gives."""

    def __init__(self, model: Model, student: Preprocessing, runtime: Runtime, output: Output = "model") -> None:
        """It keeps its own size, normalisation and any value range, and takes the student's channels."""
        own = model.spec.preprocessing.with_channels(student.channels)
        own = replace(own, value_range=student.value_range and (own.value_range or student.value_range))
        self.predictor = Predictor(with_preprocessing(model, own), runtime)
        self.output = output
        self.checksum = weights_checksum(model.network)

    def seconds_for(self, source: Source) -> float:
        """About how long `features_of` would take, with every device."""
        count = uncached_count(self.predictor, source, self.output)
        return count / self.predictor.speed() / self.predictor.runtime.world_size

    def features_of(self, source: Source) -> Features:
        share_features(self.predictor, source, self.output)
        return features_of(self.predictor, source, self.output)

    def credit(self) -> dict[str, str | None]:
        """For the student's lineage."""
        spec = self.predictor.model.spec
        return {"architecture": spec.architecture, "base_model": spec.base_model, "license": spec.license}


def share_that_fits(teachers: Sequence[FrozenModel], source: Source, minutes: float) -> tuple[float, str]:
    """How much of their one pass a run of that length has time for, and the start of a message if it is not all."""
    needed, allowed = sum(teacher.seconds_for(source) for teacher in teachers), _SHARE_OF_MINUTES * 60 * minutes
    return allowed / max(needed, allowed), f"The teacher's one pass would take about {needed / 60:.1f} minutes."


class Teacher(FrozenModel):
    """A classifier. It can also score each of the student's views."""

    def __init__(self, model: Model, classes: Sequence[str], student: Preprocessing, runtime: Runtime) -> None:
        # DeiT's two heads read a token each, so no one vector stands for its scores.
        super().__init__(model, student, runtime, "model" if len(heads(model.network)) == 1 else "logits")
        own = self.predictor.model.spec.preprocessing
        self.rescale = None
        if student.value_range and own.value_range != student.value_range:
            ranges = torch.tensor([student.value_range, own.value_range], device=runtime.device)
            (low, high), (own_low, own_high) = ranges.permute(0, 2, 1)[..., None, None]
            self.rescale = (high - low) / (own_high - own_low), 255 * (low - own_low) / (own_high - own_low)
        self.student_input = Normaliser(student.mean, student.std, runtime.device)
        self.order = torch.tensor(aligned_classes(model, classes), device=runtime.device)

    def logits_of(self, source: Source) -> Callable[[list[int]], Tensor]:
        """A function of positions in the source. It runs on the centre of each image that the cache lacks."""
        network, features = self.predictor.network, self.features_of(source)

        @torch.no_grad()
        def logits(positions: list[int]) -> Tensor:
            vectors = features.vectors(np.array(positions))
            return (vectors if self.output == "logits" else LinearHead.of(network)(vectors))[:, self.order]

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
