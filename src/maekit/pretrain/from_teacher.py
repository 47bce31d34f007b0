"""`mae --teacher`: a frozen encoder's features are the main target. The loss is in objectives/mae/taught.py."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from maekit.common.errors import require
from maekit.data.batch import Batch
from maekit.data.images.geometry import Size
from maekit.inference.features import Features
from maekit.models.adapt import sensible_size, with_preprocessing
from maekit.models.load import load_model
from maekit.models.spec import Model
from maekit.objectives.mae.taught import TaughtAutoencoder
from maekit.pretrain.from_pixels import FromPixels, MaeConfig
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.state import TrainState
from maekit.training.teacher import FrozenModel, share_that_fits

_SAMPLED = 4096  # images, for each feature's mean and deviation


class FromTeacher(FromPixels):
    """The teacher runs once on each image, as it would cost several times the student's step on every view."""

    objective: TaughtAutoencoder
    objective_type = TaughtAutoencoder

    def __init__(self, config: MaeConfig, inputs: Inputs, runtime: Runtime) -> None:
        teacher = load_model(str(config.teacher))
        super().__init__(config, inputs, runtime)
        self.objective.learn_from(teacher.feature_width, config.teacher_share)
        sized = with_preprocessing(teacher, replace(teacher.spec.preprocessing, size=self._size_for(teacher)))
        self.teacher = FrozenModel(sized, self.objective.spec.preprocessing, runtime)
        self.earlier_models.append(teacher)

    def start(self) -> None:
        if self.config.is_timed:
            self.runtime.on_first(self._require_time)
        self._features = self.teacher.features_of(self.samplers[0].source)
        self._val_features = self.val and self.teacher.features_of(self.val)
        positions = self._features.positions
        sample = self._features.vectors(positions[:: len(positions) // _SAMPLED + 1])
        self._mean = sample.mean(dim=0)
        self._deviation = (sample - self._mean).square().mean().sqrt().clamp_min(1e-6)
        super().start()

    def prepare(self, batch: Batch, state: TrainState) -> Batch:
        return replace(self.augmenter(batch), teacher_features=self._targets(self._features, batch.positions))

    def with_targets(self, batch: Batch) -> Batch:
        assert self._val_features
        return replace(batch, teacher_features=self._targets(self._val_features, batch.seeds.tolist()))

    def summary(self) -> dict[str, str]:
        size = self.teacher.predictor.model.spec.image_size
        return {"teacher": f"{self.config.teacher}, once for each image, at {size[0]} x {size[1]} px"}

    def identity(self) -> dict[str, str]:
        return {"the teacher": self.teacher.checksum}

    def lineage(self) -> dict[str, Any]:
        return {"teacher": self.teacher.credit(), "loss": "feature"}

    def _targets(self, features: Features, positions: list[int]) -> Tensor:
        return (features.vectors(np.array(positions)) - self._mean) / self._deviation

    def _require_time(self) -> None:
        share, problem = share_that_fits([self.teacher], self.samplers[0].source, self.config.minutes or 0)
        require(share == 1, f"{problem} Raise --minutes, or lower --teacher_size.")

    def _size_for(self, teacher: Model) -> Size:
        if self.config.teacher_size:
            return self.config.teacher_size, self.config.teacher_size
        own = sensible_size(teacher)
        grid = getattr(getattr(teacher.network, "patch_embed", None), "grid_size", None)
        if not grid or getattr(teacher.network, "pos_embed", None) is None:
            return own
        (rows, columns), (height, width) = self.objective.grid, teacher.spec.image_size
        matching = rows * (height // grid[0]), columns * (width // grid[1])
        return matching if max(matching) <= max(own) else own
