"""One ONNX file, with a dynamic batch, and the labels and preprocessing in its metadata."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from maekit.common.errors import require
from maekit.models.convert.checks import require_same, trial_images
from maekit.models.spec import Model

_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph


@contextmanager
def _exporter_silenced() -> Iterator[None]:
    """All that it says is about its own insides."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def write_onnx(model: Model, file: Path) -> None:
    import onnx
    import onnxruntime

    spec, network = model.spec, model.network
    require(4 * model.parameter_count < _LARGEST_FILE, "The model is past the 2 GB that one ONNX file can hold.")
    with _exporter_silenced():
        program = torch.onnx.export(
            network,
            (trial_images(spec, 2),),
            input_names=["pixel_values"],
            output_names=["logits" if spec.classes else "features"],
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    activation = "none" if not spec.classes else "sigmoid" if spec.multi_label else "softmax"
    metadata = {
        "labels": json.dumps(spec.classes),
        "preprocessing": json.dumps(spec.preprocessing.to_metadata()),
        "activation": activation,
    }
    onnx.helper.set_model_props(proto, metadata | ({"license": spec.license} if spec.license else {}))
    file.write_bytes(proto.SerializeToString())

    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    for count in (1, 3):
        images = trial_images(spec, count)
        with torch.no_grad():
            expected = network(images)
        require_same(
            torch.from_numpy(session.run(None, {"pixel_values": images.numpy()})[0]), expected, "The ONNX model"
        )
