"""What a finished model has to show in its report."""

from collections.abc import Mapping

from PIL import Image

from maekit.apply.inference import Inference
from maekit.apply.metrics import Metrics
from maekit.data.source import Source
from maekit.report.attention import attention_maps
from maekit.report.page import Findings
from maekit.report.pictures import side_by_side, spotlight, to_picture

_ATTENTION_MAPS = 12


def attention_picture(inference: Inference, source: Source) -> Mapping[str, Image.Image]:
    batch = inference.pick(source, source.spread(_ATTENTION_MAPS))
    if not len(batch) or not (found := attention_maps(inference.network, batch.images)):
        return {}
    pixels = inference.normaliser.undo(batch.images)
    return {found[0]: side_by_side([pixels, spotlight(pixels, found[1])])}


def classifier_findings(inference: Inference, source: Source, metrics: Metrics | None) -> Findings:
    pictures = attention_picture(inference, source)
    if metrics is None:
        return Findings(pictures=pictures)
    mistakes = []
    for mistake in sorted(metrics.mistakes, key=lambda mistake: mistake.position):  # so each shard is opened once
        batch = inference.pick(source, [mistake.position])
        mistakes.append((to_picture(inference.normaliser.undo(batch.images)[0]), batch.paths[0], mistake))
    mistakes.sort(key=lambda shown: metrics.mistakes.index(shown[2]))
    return Findings(metrics.headline(), {}, pictures, metrics.per_class, metrics.confusion, mistakes)
