"""A score for a student whose teacher has learnt from every label, so that no labelled image is new to it.

It is the teacher's held-out accuracy, less the share that the student loses on unlabelled images that were set aside,
if the teacher's calibrated scores are taken as the truth. A student that has outgrown its teacher is understated.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from maekit.data.sources.content import checksums
from maekit.data.sources.source import Source
from maekit.inference.calibration import fit_scale, scale_head
from maekit.inference.estimates import averaged, top1_results
from maekit.inference.predictor import Predictor
from maekit.inference.scores import Scores, probabilities

_MOST_SET_ASIDE, _FEWEST_SET_ASIDE = 128, 10
_SET_ASIDE_SHARE = 0.1


def set_aside(pool: Source, learnt_before: np.ndarray) -> tuple[Source, Source | None]:
    """Unlabelled images to train on, and a few to compare the student with its teacher on."""
    keys = checksums(pool)
    fresh = np.setdiff1d(keys, learnt_before)  # in the order of their checksums, which is a random one
    count = min(_MOST_SET_ASIDE, int(_SET_ASIDE_SHARE * len(fresh)))
    if count < _FEWEST_SET_ASIDE:
        return pool, None
    aside = np.isin(keys, fresh[:count])
    return pool.select(~aside), pool.select(aside)


def inherited_results(
    student: Predictor,
    aside: Source,
    teacher_logits: Callable[[list[int]], Tensor],
    held_out: Sequence[Scores],
    calibrate: bool,
) -> dict[str, float]:
    """Also calibrates the student, against its teacher."""
    multi_label = student.model.spec.multi_label
    batches = [(student.logits(batch.images), batch.seeds) for batch in student.batches(aside, None, shared=False)]
    logits, positions = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
    teachers = averaged(held_out)
    truth = probabilities(teacher_logits(positions.tolist()).cpu() * fit_scale(teachers, multi_label), multi_label)
    if calibrate:
        scale_head(student.network, fit_scale(Scores(logits, truth, positions), multi_label))
    kept = truth.gather(1, logits.argmax(dim=1, keepdim=True)).sum() / truth.amax(dim=1).sum()
    return top1_results(teachers, float(kept))
