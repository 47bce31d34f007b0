"""A score for a student whose teacher has learnt from every label, so that no labelled image is new to it.

It is the teacher's held-out accuracy, less what the student loses against it on unlabelled images that were set aside.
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

    def of_distilled(self, student: Predictor, teacher_logits: LogitsAt, calibrate: bool) -> dict[str, float]:
        """The teacher's calibrated scores are taken as the truth. They can calibrate the student too."""
        multi_label = student.model.spec.multi_label
        logits, positions = self._logits(student)
        truth = probabilities(
            teacher_logits(positions.tolist()).cpu() * fit_scale(self.held_out, multi_label), multi_label
        )
        if calibrate:
            scale_head(student.network, fit_scale(Scores(logits, truth, positions), multi_label))
        kept = truth.gather(1, logits.argmax(dim=1, keepdim=True)).sum() / truth.amax(dim=1).sum()
        return top1_results(self.held_out, float(kept))

    def of_self_trained(self, student: Predictor, teacher_logits: LogitsAt) -> dict[str, float]:
        """It is meant to mend its teacher's errors. Only changes beyond as many as those count against it."""
        logits, positions = self._logits(student)
        agreement = (logits.argmax(dim=1) == teacher_logits(positions.tolist()).argmax(dim=1).cpu()).double().mean()
        accuracy = top1_results(self.held_out)["top1"] / 100
        return top1_results(self.held_out, min(1.0, float(agreement) / max(accuracy, 1e-9)))

    def _logits(self, student: Predictor) -> tuple[Tensor, Tensor]:
        batches = student.batches(self.aside, None, part_of=self.aside.count)
        logits, positions = zip(*((student.logits(batch.images).cpu(), batch.seeds) for batch in batches), strict=True)
        return torch.cat(logits), torch.cat(positions)
