"""Running a model over a source, batch by batch. Every command that uses a model starts here."""

import math
import timeit
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from maekit.common.console import Bar
from maekit.data.augment.augmenter import Normaliser
from maekit.data.batch import Batch
from maekit.data.images.unreadable import Unreadable
from maekit.data.loading.loader import OrderedLoader
from maekit.data.sources.source import Source
from maekit.inference.prediction import Prediction
from maekit.inference.scores import probabilities
from maekit.models.spec import Model
from maekit.objectives.logits import head_inputs
from maekit.runtime.devices import Runtime
from maekit.runtime.failures import explained_failures

Pooling = Literal["model", "mean"]
Output = Pooling | Literal["logits"]
_BATCH_PIXELS = {"cpu": 16 * 224**2, "cuda": 256 * 224**2}
_CLOSE_CALL = 0.1  # between logits
_LARGEST_BATCH = {"cpu": 128, "cuda": 2048}


class Predictor:
    """A model on its device, with the preprocessing that it expects."""

    def __init__(self, model: Model, runtime: Runtime, batch_size: int | None = None) -> None:
        spec = model.spec
        self.model = model
        self.runtime = runtime
        self.network = model.network.to(runtime.device).eval()
        runtime.choose_kernels(self.network, training=False)
        self.normaliser = Normaliser(spec.preprocessing.mean, spec.preprocessing.std, runtime.device)
        fitting = (
            _BATCH_PIXELS[runtime.device.type] // math.prod(spec.image_size) * 3 // max(3, spec.preprocessing.channels)
        )
        self.batch_size = batch_size or max(1, min(_LARGEST_BATCH[runtime.device.type], fitting))
        self.unreadable: dict[str, str] = {}
        # Low precision moves a transformer's scores by about 0.01, but those of a MobileNet by over 0.1.
        self.precision = "fp32" if runtime.precision_is_auto and not is_transformer(self.network) else runtime.precision

    def batches(
        self, source: Source, title: str | None, class_ids: Mapping[str, int] | None = None, part_of: int | None = None
    ) -> Iterator[Batch]:
        """This process's share, normalised, on the device. Silent without a title. Bad files go to `unreadable`.

        A source that is `part_of` some number of images is not shared: this process takes all of it.
        """
        runtime = self.runtime
        quiet = title is None
        unreadable = Unreadable(part_of or source.count)
        self.unreadable = unreadable.files
        class_count = 0 if class_ids is None else max(len(self.model.spec.classes), 1 + max(class_ids.values()))
        ordered = OrderedLoader(source, self.model.spec.preprocessing, self.batch_size, class_ids, class_count)
        starts = ordered.share() if part_of else ordered.share(runtime.rank, runtime.world_size)
        with Bar(title or "", min(source.count, len(starts) * self.batch_size), hidden=quiet) as bar:
            for batch in ordered.load(starts, runtime.workers, runtime.on_gpu):
                unreadable.add(batch.unreadable, quietly=quiet)
                if len(batch):
                    yield self.normalised(batch)
                bar.advance(len(batch) + len(batch.unreadable))
        if not quiet and runtime.world_size == 1:
            unreadable.summarise()

    def predictions(self, source: Source) -> Iterator[Prediction]:
        spec = self.model.spec
        for batch in self.batches(source, "predict"):
            scores = probabilities(self.logits(batch.images), spec.multi_label).cpu().numpy()
            for row, path in zip(scores, batch.paths, strict=True):
                yield Prediction.of(row, spec.classes, spec.multi_label, path)

    def pick(self, source: Source, positions: list[int]) -> Batch:
        """A few images by their place in the source."""
        return self.normalised(OrderedLoader(source, self.model.spec.preprocessing, len(positions)).build(positions))

    def normalised(self, batch: Batch) -> Batch:
        batch = batch.to(self.runtime.device)
        return replace(batch, images=self.normaliser(batch.images))

    def shown(self, images: Tensor) -> Tensor:
        """From the model's inputs to (B, 3, H, W) pixels for a picture."""
        return self.normaliser.undo(images)[:, torch.tensor(self.model.spec.preprocessing.shown_bands)]

    def logits(self, images: Tensor) -> Tensor:
        """Unless the user chose a low precision, close calls are made again in fp32, so the labels are fp32's."""
        logits = self.quick_logits(images)
        if self.precision == "fp32" or not self.runtime.precision_is_auto:
            return logits
        margins = logits.abs().amin(dim=1) if self.model.spec.multi_label else logits.topk(2).values.diff().abs()[:, 0]
        if (close := margins < _CLOSE_CALL).any():
            with torch.no_grad():
                logits[close] = self.network(images[close])
        return logits

    def quick_logits(self, images: Tensor) -> Tensor:
        """This never waits for the device."""
        with torch.no_grad():
            return self.network.forward_head(self._features(images))  # the head in fp32, for unrounded scores

    def speed(self) -> float:
        """Images per second through the network alone: the quicker of two batches."""
        count = self.batch_size if self.runtime.on_gpu else max(1, self.batch_size // 2)
        images = torch.zeros(count, *self.model.spec.input_shape, device=self.runtime.device)
        return count / min(timeit.repeat(lambda: self.quick_logits(images).cpu(), number=1, repeat=2))

    def pooled(self, images: Tensor, pooling: Output = "model") -> Tensor:
        if pooling == "logits":
            return self.quick_logits(images)
        if pooling == "mean":
            return self.patch_tokens(images).mean(dim=1)
        with torch.no_grad():
            return self.network.forward_head(self._features(images), pre_logits=True).flatten(1)

    def patch_tokens(self, images: Tensor) -> Tensor:
        """(B, patches, width) in reading order, without class or distillation tokens."""
        features = self._features(images, all_tokens=True)
        if features.ndim == 3:
            return features[:, getattr(self.network, "num_prefix_tokens", 0) :]
        channels_last = getattr(self.network, "output_fmt", "NCHW") == "NHWC"
        return features.flatten(1, 2) if channels_last else features.flatten(2).transpose(1, 2)

    def _features(self, images: Tensor, all_tokens: bool = False) -> Tensor:
        with (
            torch.no_grad(),
            self.runtime.autocast(self.precision),
            explained_failures("Lower --batch_size, or in training --device_batch_size."),
        ):
            features = self.network.forward_features(images) if all_tokens else head_inputs(self.network, images)
            return tree_map(Tensor.float, features)


def is_transformer(network: nn.Module) -> bool:
    """Attention, and no convolution but the one that embeds the patches."""
    convolutions = sum(isinstance(module, nn.Conv2d) for module in network.modules())
    return convolutions <= 1 and any(hasattr(module, "attn") for module in network.modules())
