"""DeiT distillation (Touvron et al., 2020): one head learns the labels and another the teacher."""

from dataclasses import replace
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from maekit.data.batch import Batch
from maekit.models.spec import Model
from maekit.objectives.classification import LabelLoss
from maekit.objectives.logits import training_logits
from maekit.objectives.objective import Objective

TeacherLoss = Literal["hard", "soft"]


class Distillation(Objective):
    """Weighs the labels' loss against the teacher's, whose logits come with the batch."""

    def __init__(
        self,
        model: Model,
        label_loss: LabelLoss,
        kind: TeacherLoss = "hard",
        alpha: float = 0.5,
        temperature: float = 1.0,
        labelled_share: float = 1.0,
    ) -> None:
        super().__init__(model)
        self.label_loss = label_loss
        self.kind = kind
        self.alpha = alpha
        self.temperature = temperature
        self.labelled_share = labelled_share
        if hasattr(self.network, "set_distilled_training"):
            self.network.set_distilled_training(True)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.teacher_logits is not None
        outputs = training_logits(self.network, batch.images)
        # A student without the distillation token learns both losses through its one head.
        class_logits, distill_logits = outputs if isinstance(outputs, tuple) else (outputs, outputs)
        teacher_loss = self.teacher_loss(distill_logits.float(), batch.teacher_logits)
        if self.labelled_share:
            label_loss = self.label_loss(class_logits, batch.targets) / self.labelled_share
        else:  # inference averages the heads, so without labels the class head learns from the teacher too
            label_loss = self.teacher_loss(class_logits.float(), batch.teacher_logits)
        loss = (1 - self.alpha) * label_loss + self.alpha * teacher_loss
        return {"loss": loss, "label_loss": label_loss, "teacher_loss": teacher_loss}

    def example_batch(self, count: int) -> Batch:
        batch = super().example_batch(count)
        return replace(batch, teacher_logits=batch.targets)

    def teacher_loss(self, student: Tensor, teacher: Tensor) -> Tensor:
        multi_label, temperature = self.label_loss.multi_label, self.temperature
        if self.kind == "hard":
            if multi_label:
                return F.binary_cross_entropy_with_logits(student, (teacher > 0).float())
            return F.cross_entropy(student, teacher.argmax(dim=1))
        student, teacher = student / temperature, teacher / temperature
        if multi_label:
            return temperature**2 * F.binary_cross_entropy_with_logits(student, teacher.sigmoid())
        # Summed over classes and averaged over images, so its weight does not shrink with the number of classes.
        return temperature**2 * F.kl_div(student.log_softmax(dim=1), teacher.softmax(dim=1), reduction="batchmean")
