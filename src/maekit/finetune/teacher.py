"""The frozen teacher. It stays outside the objective, so it is never trained, shared or saved."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from maekit.apply.inference import Inference
from maekit.data.augment import Normaliser
from maekit.data.labels import match_classes
from maekit.engine.devices import Runtime
from maekit.errors import require, some
from maekit.models.spec import Model
from maekit.training.backbone import weights_checksum


class Teacher:
    def __init__(self, model: Model, classes: Sequence[str], student_input: Normaliser, runtime: Runtime) -> None:
        self.inference, self.student_input = Inference(model, runtime), student_input
        self.checksum = weights_checksum(model.network)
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
