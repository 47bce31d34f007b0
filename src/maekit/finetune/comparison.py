"""Teacher and student side by side."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from maekit.data.sources.labels import class_ids
from maekit.data.sources.source import Source
from maekit.inference.metrics import accuracy_results, with_interval
from maekit.inference.predictor import Predictor
from maekit.training.teacher import Teacher

COMPARED_IMAGES = 128  # where there are no validation images


def compare(
    teachers: Sequence[Teacher],
    teacher_logits: Callable[[list[int]], Tensor],
    student: Predictor,
    source: Source,
    has_labels: bool,
) -> list[list[str]]:
    """Each model sees the images through its own preprocessing."""
    spec = student.model.spec
    ids = class_ids(source, spec.classes, spec.label_aliases()) if has_labels else None
    counts = torch.zeros(4, dtype=torch.int64)  # images, those on which the two agree, and each one's hits
    for batch in student.batches(source, None, ids):
        answers = torch.stack([teacher_logits(batch.seeds.tolist()), student.logits(batch.images)]).argmax(dim=2)
        counts[:2] += torch.tensor([len(batch), int((answers[0] == answers[1]).sum())])
        if has_labels:
            counts[2:] += batch.targets.gather(1, answers.T).sum(dim=0).cpu()
    count, agreed, *hits = torch.stack(student.runtime.gather(counts)).sum(dim=0).tolist()
    top1 = [
        f"{with_interval(accuracy_results(100 * n / count, count))} of {count:,}" if has_labels else "-" for n in hits
    ]
    parameters = sum(teacher.predictor.model.parameter_count for teacher in teachers)
    speed = 1 / sum(1 / teacher.predictor.speed() for teacher in teachers)
    agreement = f"{100 * agreed / max(1, count):.1f} of {count:,}"
    return [
        ["model", "top1", "agreement", "parameters", "images/s"],
        ["teacher", top1[0], "-", f"{parameters:,}", f"{speed:,.0f}"],
        ["student", top1[1], agreement, f"{student.model.parameter_count:,}", f"{student.speed():,.0f}"],
    ]
