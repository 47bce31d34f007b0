"""An ONNX model with 8-bit weights."""

import copy
import itertools
import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

_OUTLIER_IMAGES = 16
_OUTLIER = 8  # a channel's largest value, as a multiple of the median channel's
_MOVED = 0.5  # the power of that multiple which goes into the weights


def quantise(source: Path, target: Path, is_transformer: bool, images: Iterable[np.ndarray]) -> None:
    """A transformer's activations are scaled anew for each call. A CNN's are fixed on `images`.

    Weights use 7 bits of the 8, as processors without VNNI overflow on the full range.
    """
    import onnx
    from onnxruntime import quantization

    proto = onnx.load(source)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    del proto.graph.value_info[:]  # the quantiser transposes weights, and would find the stated shapes wrong
    options = {"per_channel": True, "reduce_range": True}
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it gives advice through the root logger
    try:
        if is_transformer:
            _tame_outliers(proto, itertools.islice(images, _OUTLIER_IMAGES))
            quantization.quantize_dynamic(proto, target, ["MatMul", "Gemm"], **options)
        else:
            inputs = ({"pixel_values": image[None]} for image in images)
            reader = SimpleNamespace(get_next=lambda: next(inputs, None))
            quantization.quantize_static(
                proto, target, reader, activation_type=quantization.QuantType.QUInt8, **options
            )
    finally:
        logging.disable(disabled)
    proto = onnx.load(target)
    del proto.graph.value_info[:]
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, target)


def _tame_outliers(proto: Any, images: Iterable[np.ndarray]) -> None:
    """SmoothQuant (Xiao et al., 2023). A few huge channels would leave the others almost no levels.

    They are scaled down before the product, and their rows of the weights up, which changes nothing in fp32.
    """
    import onnx

    graph = proto.graph
    weights = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    uses = Counter(name for node in graph.node for name in node.input)
    products = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    products = [node for node in products if uses[node.input[1]] == 1]
    for node, peaks in zip(products, _channel_peaks(proto, [node.input[0] for node in products], images), strict=True):
        excess = peaks / max(np.median(peaks), 1e-6)
        if excess.max() > _OUTLIER:
            scale, weight = excess.clip(min=1) ** _MOVED, weights[node.input[1]]
            weight.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * scale[:, None], weight.name)
            )
            factor, tamed = f"{weight.name}_factor", f"{weight.name}_input"
            graph.initializer.append(onnx.numpy_helper.from_array(1 / scale, factor))
            place = next(index for index, other in enumerate(graph.node) if other.output == node.output)
            graph.node.insert(place, onnx.helper.make_node("Mul", [node.input[0], factor], [tamed]))
            node.input[0] = tamed


def _channel_peaks(proto: Any, names: list[str], images: Iterable[np.ndarray]) -> list[np.ndarray]:
    """For each named activation, the largest magnitude in each channel."""
    import onnx
    import onnxruntime

    watched = copy.deepcopy(proto)
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    session = onnxruntime.InferenceSession(watched.SerializeToString(), providers=["CPUExecutionProvider"])
    peaks = [
        [
            np.abs(values).reshape(-1, values.shape[-1]).max(axis=0)
            for values in session.run(names, {"pixel_values": image[None]})
        ]
        for image in images
    ]
    return [np.max(of_name, axis=0) for of_name in zip(*peaks, strict=True)]
