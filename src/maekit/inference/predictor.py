"""Running a model over a source, batch by batch. Every stage that uses a model starts here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from maekit.common.console import Bar
from maekit.common.errors import require, require_positive
from maekit.data.augment.augmenter import Normaliser
from maekit.data.batch import Batch
from maekit.data.images.unreadable import Unreadable
from maekit.data.loading.loader import OrderedBatches
from maekit.data.loading.views import CentreView
from maekit.data.sources.source import Source, SourceOptions
from maekit.models.spec import Model
from maekit.runtime.devices import DeviceConfig, Runtime, start_runtime
from maekit.runtime.failures import explained_failures

Pooling = Literal["model", "mean"]
_BATCH_PIXELS = {"cpu": 16 * 224**2, "cuda": 256 * 224**2}
_LARGEST_BATCH = {"cpu": 128, "cuda": 2048}


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(DeviceConfig):
    model: str
    """A run folder, a model folder, a checkpoint file or a Hub id."""
    data: str
    """Shards, an image folder, one image, a label table, a URL or a Hugging Face data set."""
    batch_size: int | None = None
    """Images per device at a time. By default, what suits the device."""
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "batch_size")


class Predictor:
    def __init__(self, model: Model, runtime: Runtime, batch_size: int | None = None) -> None:
        spec, kind = model.spec, runtime.device.type
        self.model, self.runtime = model, runtime
        self.network = model.network.to(runtime.device).eval()
        runtime.tune(self.network, training=False)
        self.normaliser = Normaliser(spec.mean, spec.std, runtime.device)
        self.view = CentreView(spec.image_size, spec.crop_pct, spec.squash, spec.interpolation)
        pixels = spec.image_size[0] * spec.image_size[1]
        self.batch_size = batch_size or max(1, min(_LARGEST_BATCH[kind], _BATCH_PIXELS[kind] // pixels))
        self.unreadable: dict[str, str] = {}

    def batches(self, source: Source, title: str | None, class_ids: Mapping[str, int] | None = None) -> Iterator[Batch]:
        """This process's share, normalised, on the device. Silent without a title. Bad files go to `unreadable`."""
        runtime, unreadable, quiet = self.runtime, Unreadable(source.count), title is None
        class_count = 0 if class_ids is None else max(len(self.model.spec.classes), 1 + max(class_ids.values()))
        ordered = OrderedBatches(source, self.view, self.batch_size, class_ids, class_count)
        starts, self.unreadable = ordered.share(runtime.rank, runtime.world_size), unreadable.files
        with Bar(title or "", min(source.count, len(starts) * self.batch_size), hidden=quiet) as bar:
            for batch in ordered.load(starts, runtime.workers, runtime.on_gpu):
                unreadable.add(batch.unreadable, quietly=quiet)
                if len(batch):
                    yield self.normalised(batch)
                bar.advance(len(batch) + len(batch.unreadable))
                bar.note()
        if not quiet and runtime.world_size == 1:
            unreadable.summarise()

    def pick(self, source: Source, positions: list[int]) -> Batch:
        """A few images by their place in the source."""
        return self.normalised(OrderedBatches(source, self.view, len(positions)).build(positions))

    def normalised(self, batch: Batch) -> Batch:
        batch = batch.to(self.runtime.device)
        return replace(batch, images=self.normaliser(batch.images))

    def logits(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self.network.forward_head(self._features(images))  # the head in fp32, for unrounded scores

    def pooled(self, images: Tensor, pooling: Pooling = "model") -> Tensor:
        if pooling == "mean":
            return self.patch_tokens(images).mean(dim=1)
        with torch.no_grad():
            return self.network.forward_head(self._features(images), pre_logits=True).flatten(1)

    def patch_tokens(self, images: Tensor) -> Tensor:
        """(B, patches, width) in reading order, without class or distillation tokens."""
        features = self._features(images)
        if features.ndim == 3:
            return features[:, getattr(self.network, "num_prefix_tokens", 0) :]
        channels_last = getattr(self.network, "output_fmt", "NCHW") == "NHWC"
        return features.flatten(1, 2) if channels_last else features.flatten(2).transpose(1, 2)

    def _features(self, images: Tensor) -> Tensor:
        with torch.no_grad(), self.runtime.autocast(), explained_failures("Lower --batch_size."):
            return tree_map(Tensor.float, self.network.forward_features(images))


def start_alone(config: DeviceConfig, name: str) -> Runtime:
    runtime = start_runtime(config)
    require(runtime.world_size == 1, f"`maekit {name}` runs as one process. Start it without a launcher.")
    return runtime
