"""A score for a student whose teacher has learnt from every label, so that no labelled image is new to it.

It is the teacher's held-out accuracy, or how often the two agree on unlabelled images that were set aside, if that is
lower. A student may be mending its teacher's errors, but it cannot mend more than there are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from maekit.data.sources.content import checksums
from maekit.data.sources.source import Source
from maekit.inference.calibration import fit_scale, scale_head
from maekit.inference.estimates import averaged, on_shared_images, top1_results
from maekit.inference.metrics import ESTIMATES
from maekit.inference.predictor import Predictor
from maekit.inference.scores import Scores, probabilities
from maekit.models.spec import Model

LogitsAt = Callable[[list[int]], Tensor]  # by position in a source
_MOST_SET_ASIDE, _FEWEST_SET_ASIDE = 128, 10
_SET_ASIDE_SHARE = 0.1


@dataclass(frozen=True)
class Inheritance:
    held_out: Scores  # the teachers', averaged
    aside: Source
    rest: Source  # the unlabelled images to train on

    @classmethod
    def of(cls, teachers: Sequence[Model], classes: Sequence[str], pool: Source) -> Self | None:
        """None if the teachers have no estimate, or the pool has too few new images."""
        scores = on_shared_images(teachers, classes)
        if not scores or any(teacher.spec.lineage[-1].get("scored_on") not in ESTIMATES for teacher in teachers):
            return None
        keys = checksums(pool)
        # In the order of their checksums, which is a random one.
        fresh = np.setdiff1d(keys, np.concatenate([teacher.trained_on for teacher in teachers]))
        if len(fresh) < 2 * _FEWEST_SET_ASIDE:
            return None
        aside = np.isin(keys, fresh[: np.clip(int(_SET_ASIDE_SHARE * len(fresh)), _FEWEST_SET_ASIDE, _MOST_SET_ASIDE)])
        return cls(averaged(scores), pool.select(aside), pool.select(~aside))

    def results(self, student: Predictor, teacher_logits: LogitsAt, calibrate: bool) -> dict[str, float]:
        """With `calibrate`, the student's scores are also scaled to the teacher's."""
        batches = student.batches(self.aside, None, part_of=self.aside.count)
        parts = [(student.logits(batch.images).cpu(), batch.seeds) for batch in batches]
        logits, positions = map(torch.cat, zip(*parts, strict=True))
        taught, multi_label = teacher_logits(positions.tolist()).cpu(), student.model.spec.multi_label
        if calibrate:
            truth = probabilities(taught * fit_scale(self.held_out, multi_label), multi_label)
            scale_head(student.network, fit_scale(Scores(logits, truth, positions), multi_label))
        answers = logits.argmax(dim=1, keepdim=True)
        agrees = answers == taught.argmax(dim=1, keepdim=True)
        if multi_label:  # any of the teacher's labels will do
            agrees |= taught.gather(1, answers) > 0
        return top1_results(self.held_out, at_most=100 * float(agrees.double().mean()))
