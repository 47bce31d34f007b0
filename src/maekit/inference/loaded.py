"""`maekit.load`: a model in memory, for images in memory."""

import itertools
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Literal, TypeVar, overload

import numpy as np
from PIL import Image

from maekit.common.errors import MaekitError, UnreadableImage, require
from maekit.data.images.centre import AnyPicture, open_picture
from maekit.data.images.memory import image_bytes, is_one_image, is_path
from maekit.data.images.preprocessing import Preprocessing
from maekit.inference.prediction import Prediction

OutputKind = Literal["scores", "features"]
T = TypeVar("T")


class LoadedModel(ABC):
    """An image is a path, a file's bytes, a PIL image or an array. Any number of threads may share one model."""

    preprocessing: Preprocessing
    classes: tuple[str, ...]
    multi_label: bool
    network: Any  # the timm model, or an ONNX file's session

    @overload
    def predict(self, images: str | os.PathLike[str] | bytes | Image.Image) -> Prediction: ...
    @overload
    def predict(self, images: list[Any] | tuple[Any, ...]) -> list[Prediction]: ...
    @overload
    def predict(self, images: Any) -> Any: ...
    def predict(self, images: Any) -> Any:
        """A `Prediction` for one image, a list for a list, and for a generator an iterator that reads as it goes."""
        require(self.classes, "This model is an encoder with no trained head. Use its `embed`.")
        if is_one_image(images):
            return next(self._predictions([images]))
        predictions = self._predictions(images)
        return list(predictions) if isinstance(images, Sized) else predictions

    def embed(self, images: Any) -> np.ndarray:
        """The features that the model's head reads: a row for each image, or a vector for one."""
        if is_one_image(images):
            return next(self.outputs([images], "features"))
        return np.array(list(self.outputs(images, "features")), np.float32)

    @property
    def transform(self) -> Any:
        """A torchvision transform from an image to the network's input."""
        from maekit.inference.torch_model import input_transform  # an ONNX model may never need torch

        return input_transform(self.preprocessing)

    @abstractmethod
    def outputs(self, images: Iterable[Any], output: OutputKind) -> Iterator[np.ndarray]:
        """One row for each image, in order."""

    def _predictions(self, images: Iterable[Any]) -> Iterator[Prediction]:
        is_single = isinstance(images, Sized) and len(images) == 1
        images, again = (images, images) if is_single else itertools.tee(images)
        for scores, image in zip(self.outputs(images, "scores"), again, strict=True):
            yield Prediction.of(scores, self.classes, self.multi_label, os.fspath(image) if is_path(image) else None)

    def _viewed(self, view: Callable[[AnyPicture], T], numbered: tuple[int, Any]) -> T:
        number, image = numbered
        try:
            return view(open_picture(image_bytes(image), self.preprocessing))
        except UnreadableImage as error:
            raise MaekitError(f"Cannot read {image if is_path(image) else f'image {number}'}: {error}.") from None


def is_onnx(model: object) -> bool:
    return str(model).lower().endswith(".onnx")


def load(
    model: str | os.PathLike[str],
    *,
    image_size: int | tuple[int, int] | None = None,
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto",
    batch_size: int | None = None,
) -> LoadedModel:
    """Load a run folder, a model folder, a checkpoint file, a Hub id or an exported ONNX file."""
    with warnings.catch_warnings():  # libraries add filters as they are imported
        if is_onnx(os.fspath(model)):
            from maekit.inference.onnx_model import OnnxModel

            require(image_size is None and precision == "auto", "An ONNX file has its size and precision built in.")
            return OnnxModel(os.fspath(model))
        from maekit.inference.torch_model import TorchModel

        return TorchModel(os.fspath(model), image_size, precision, batch_size)
