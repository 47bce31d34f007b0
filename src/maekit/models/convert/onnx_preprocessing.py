"""An ONNX model with its preprocessing in front and its activation behind, so that plain pixels give scores."""

from pathlib import Path
from typing import Any

import numpy as np

from maekit.data.images.centre import covered_size
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.images.raster import LUMA
from maekit.models.spec import ModelSpec


class _Nodes:
    """Each call adds a node, and returns the name of its output. An input is such a name, or a constant array."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: str | np.ndarray, output: str = "", **attributes: Any) -> str:
        import onnx

        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"constant_of_preprocessing_{len(self.constants)}")
            if not isinstance(value, str):
                self.constants.append(onnx.numpy_helper.from_array(value, names[-1]))
        output = output or f"preprocessing_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return output


def add_preprocessing(file: Path, spec: ModelSpec, weights: str) -> None:
    """The input becomes `image`, (batch, height, width, channels): uint8 RGB, or floats for a model with a value range.

    `weights` is the checksum of the model's, which tells the file's origin.
    """
    import onnx

    proto, add = onnx.load(file), _Nodes()
    graph, preprocessing = proto.graph, spec.preprocessing
    _normalised(add, _centre(add, _planes(add, preprocessing), preprocessing), preprocessing)
    nodes = [*add.nodes, *graph.node]
    if spec.classes:
        nodes.append(onnx.helper.make_node("Sigmoid" if spec.multi_label else "Softmax", ["logits"], ["scores"]))
        graph.output[0].name = "scores"
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(add.constants)
    kind, channels = (
        (onnx.TensorProto.FLOAT, preprocessing.channels) if preprocessing.value_range else (onnx.TensorProto.UINT8, 3)
    )
    graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("image", kind, ["batch", "height", "width", channels]))
    proto.metadata_props.add(key="weights", value=weights)
    onnx.save(proto, file)


def _planes(add: _Nodes, preprocessing: Preprocessing) -> str:
    """(batch, channels, height, width), from 0 to 255."""
    import onnx

    planes = add("Cast", add("Transpose", "image", perm=[0, 3, 1, 2]), to=onnx.TensorProto.FLOAT)
    if preprocessing.value_range:
        low, high = np.array(preprocessing.value_range).T
        scaled = add("Mul", add("Sub", planes, _by_channel(low)), _by_channel(255 / (high - low)))
        return _clipped(add, add("Where", add("IsNaN", scaled), np.zeros((), np.float32), scaled))
    if preprocessing.channels == 1:
        return add("ReduceSum", add("Mul", planes, _by_channel(LUMA)), np.array([1]))
    return planes


def _centre(add: _Nodes, planes: str, preprocessing: Preprocessing) -> str:
    """The geometry of `centre_view`."""
    import onnx

    double, integer = onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64
    size = np.array(preprocessing.size)
    resized: str | np.ndarray = np.array(covered_size(preprocessing), float)
    if not preprocessing.squash:
        sides = add("Cast", add("Shape", planes, start=2), to=double)
        covering = add("Add", add("Div", sides, add("ReduceMin", add("Div", sides, resized))), np.array(1e-9))
        resized = add("Floor" if size[0] == size[1] else "Round", covering)
    shape = add("Concat", add("Shape", planes, end=2), add("Cast", resized, to=integer), axis=0)
    mode = {"mode": "linear"} if preprocessing.interpolation == "bilinear" else {"mode": "cubic", "cubic_coeff_a": -0.5}
    planes = add("Resize", planes, "", "", shape, antialias=1, exclude_outside=1, **mode)
    corner = add("Cast", add("Round", add("Mul", add("Sub", resized, size.astype(float)), np.array(0.5))), to=integer)
    return _clipped(add, add("Slice", planes, corner, add("Add", corner, size), np.array([2, 3])))


def _normalised(add: _Nodes, pixels: str, preprocessing: Preprocessing) -> None:
    mean, std = (_by_channel(255 * np.array(values)) for values in (preprocessing.mean, preprocessing.std))
    add("Div", add("Sub", pixels, mean), std, output="pixel_values")


def _clipped(add: _Nodes, pixels: str) -> str:
    return add("Clip", pixels, np.zeros((), np.float32), np.full((), 255, np.float32))


def _by_channel(values: Any) -> np.ndarray:
    return np.array(values, np.float32).reshape(1, -1, 1, 1)
