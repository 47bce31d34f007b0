"""Teacher and student side by side."""

import time

import torch

from maekit.data.sources.source import Source
from maekit.inference.estimates import Score
from maekit.inference.measure import measure
from maekit.inference.metrics import with_interval
from maekit.inference.predictor import Predictor
from maekit.training.teacher import Teacher

_COMPARED_WITHOUT_VALIDATION = 512


def compare(teacher: Teacher, student: Predictor, source: Source, score: Score | None) -> list[list[str]]:
    """On the images of the student's score, or else on some of `source`. Each model has its own preprocessing."""
    if score:
        teacher_metrics, metrics = measure(teacher.predictor, score.source), score.metrics
        top1 = [f"{with_interval(each.results())} of {each.count:,}" for each in (teacher_metrics, metrics)]
        answers = [torch.from_numpy(teacher_metrics.predictions), torch.from_numpy(metrics.predictions)]
    else:
        positions, top1 = list(range(min(source.count, _COMPARED_WITHOUT_VALIDATION))), ["-", "-"]
        answers = [_answers(model, source, positions) for model in (teacher.predictor, student)]
    agreement = 100 * (answers[0] == teacher.order.cpu()[answers[1]]).float().mean()
    return [
        ["model", "top1", "agreement", "parameters", "images/s"],
        [
            "teacher",
            top1[0],
            "100.00",
            f"{teacher.predictor.model.parameter_count:,}",
            f"{_speed(teacher.predictor):,.0f}",
        ],
        ["student", top1[1], f"{agreement:.2f}", f"{student.model.parameter_count:,}", f"{_speed(student):,.0f}"],
    ]


def _answers(model: Predictor, source: Source, positions: list[int]) -> torch.Tensor:
    batches = (
        model.pick(source, positions[i : i + model.batch_size]) for i in range(0, len(positions), model.batch_size)
    )
    return torch.cat([model.logits(batch.images).argmax(dim=1).cpu() for batch in batches if len(batch)])


def _speed(model: Predictor) -> float:
    """Images per second through the model alone: the quicker of two batches."""
    images, seconds = torch.zeros(model.batch_size, *model.model.spec.input_shape, device=model.runtime.device), []
    for _ in range(2):
        started = time.perf_counter()
        model.logits(images).cpu()
        seconds.append(time.perf_counter() - started)
    return model.batch_size / min(seconds)
