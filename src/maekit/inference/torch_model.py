"""A `Predictor` for images in memory."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from timm.layers import to_2tuple
from torch import Tensor
from torchvision.transforms import Compose, Normalize

from maekit.common.errors import require
from maekit.common.parallel import in_threads
from maekit.data.images.centre import AnyPicture, centre_view, open_picture
from maekit.data.images.memory import image_bytes
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.loader import as_channels
from maekit.data.loading.resize import resize
from maekit.inference.loaded import LoadedModel, OutputKind
from maekit.inference.predictor import Predictor
from maekit.inference.scores import probabilities
from maekit.models.adapt import sensible_size, with_preprocessing
from maekit.models.load import load_model
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import Runtime


class TorchModel(LoadedModel):
    """`network` is the timm model."""

    def __init__(
        self, name: str, image_size: int | tuple[int, int] | None, precision: Any, batch_size: int | None
    ) -> None:
        require(precision in ("auto", "bf16", "fp16", "fp32"), "precision must be auto, bf16, fp16 or fp32.")
        size = to_2tuple(image_size) if image_size else None
        with torch.random.fork_rng([]):  # building a network draws random numbers
            model = load_model(name, size)
            model = with_preprocessing(
                model, replace(model.spec.preprocessing, size=size or sensible_size(model, name))
            )
        self._predictor = Predictor(model, Runtime(DeviceConfig(precision=precision), alone=True), batch_size)
        self.network = model.network
        self.preprocessing = model.spec.preprocessing
        self.classes = model.spec.classes
        self.multi_label = model.spec.multi_label

    def outputs(self, images: Iterable[Any], output: OutputKind) -> Iterator[np.ndarray]:
        predictor, size = self._predictor, self._predictor.batch_size
        view = partial(self._viewed, partial(_view, self.preprocessing))
        if isinstance(images, Sized) and len(images) == 1:
            views: Iterator[Tensor] = map(view, enumerate(images))
        else:  # the next batch is decoded while this one runs
            views = in_threads(view, enumerate(images), max(1, predictor.runtime.workers), ahead=size)
        while batch := list(itertools.islice(views, size)):
            inputs = predictor.normaliser(torch.stack(batch).to(predictor.runtime.device))
            rows = (
                probabilities(predictor.logits(inputs), self.multi_label)
                if output == "scores"
                else predictor.pooled(inputs)
            )
            yield from rows.cpu().numpy().copy()  # not a view that holds on to every token


def input_transform(preprocessing: Preprocessing) -> Compose:
    return Compose([_CentreView(preprocessing), Normalize(preprocessing.mean, preprocessing.std)])


@dataclass(frozen=True)
class _CentreView:
    preprocessing: Preprocessing

    def __call__(self, image: Any) -> Tensor:
        return _view(self.preprocessing, open_picture(image_bytes(image), self.preprocessing)) / 255


def _view(preprocessing: Preprocessing, picture: AnyPicture) -> Tensor:
    """(C, H, W), from 0 to 255."""
    return as_channels(centre_view(picture, preprocessing, resize).permute(2, 0, 1)[None], preprocessing.channels)[0]
