"""An ONNX model with 8-bit weights."""

import logging
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def quantise(source: Path, target: Path, is_transformer: bool, images: Iterable[np.ndarray]) -> None:
    """A transformer's activations have outliers, so they are scaled anew for each image. A CNN's are fixed on `images`.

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
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, target)
