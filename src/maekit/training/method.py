"""What is particular to one training stage. docs/architecture.md shows how to add one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from maekit.data.augment.augmenter import AugmentConfig, Augmenter, Normaliser
from maekit.data.batch import Batch
from maekit.data.loading.pixels import with_fit, with_values_of_data
from maekit.data.loading.profile import Profile
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.source import Source
from maekit.inference.predictor import Predictor
from maekit.models.adapt import sensible_size, transfer
from maekit.models.spec import Model, ModelSpec
from maekit.objectives.objective import Objective
from maekit.report.page import Report
from maekit.runtime.devices import Runtime
from maekit.training.backbone import backbone_spec, new_model
from maekit.training.config import TrainConfig
from maekit.training.inputs import Inputs
from maekit.training.run_folder import RunFolder
from maekit.training.state import TrainState

Unused = Iterator[tuple[str, str]]  # a setting's dotted name, and why it cannot act


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, float]
    score: tuple[float, ...] | None  # the weights with the highest are kept; without it, the last
    note: str = ""  # shown beside the progress bar


class Method:
    """A subclass's `__init__` opens its data, and sets `objective` and `samplers`. The rest is optional."""

    objective: Objective
    samplers: list[Sampler]  # which images make up a batch; an epoch is one pass over the last
    val: Source | None = None  # if there is one, `validate` is called
    augment = AugmentConfig()
    replayed_steps: int | None = None  # if set, only this many different batches are made
    further_training = 0.0  # what `finish` trains, as a multiple of the run itself
    further_validation = 0.0  # the seconds that `validate` takes beyond one pass over `val`
    reads_val_labels = False  # even if it is no classifier
    closing_images = 0  # about how many images `finish` and `report` put through the network
    is_trial = False  # whether this is a part of another run, as a fold of cross-validation is

    def __init__(self, config: TrainConfig, inputs: Inputs, runtime: Runtime) -> None:
        self.config = config
        self.inputs = inputs
        self.runtime = runtime
        self.ema = config.ema
        self.init_notes: list[str] = []  # what is new or adapted in the weights of --init

    @cached_property
    def earlier_models(self) -> list[Model]:
        """All that this one learns from. A method adds its teachers."""
        return [self.init] if self.init else []

    @cached_property
    def init(self) -> Model | None:
        return None if self.config.init is None else self.inputs.model(self.config.init)

    @property
    def model(self) -> Model:
        return Model(self.objective.spec, self.objective.network, self.objective.extra_weights())

    @cached_property
    def augmenter(self) -> Augmenter:
        spec = self.objective.spec
        return Augmenter(self.augment, Normaliser(spec.preprocessing.mean, spec.preprocessing.std, self.runtime.device))

    def backbone(self, teacher: Model | None = None) -> ModelSpec:
        """The spec that the settings and --init describe, fitted to the samplers' images."""
        config = self.config
        if self.inputs.sources.as_version_1:
            return backbone_spec(config, self.init)
        if self.init and not config.image_size:
            config = replace(config, image_size=sensible_size(self.init, str(config.init)))
        spec = backbone_spec(config, self.init)
        start, profile = spec.preprocessing, Profile(self.samplers[0].source)
        if teacher and teacher.spec.preprocessing.value_range and not start.value_range:
            start = replace(teacher.spec.preprocessing, size=start.size, crop_pct=start.crop_pct)
        preprocessing = with_values_of_data(start, profile, self.config.pixels)
        ours = [model.spec for model in (self.init, teacher) if model and model.spec.lineage]
        is_whole = any(each.preprocessing.squash for each in ours) or profile.is_much_cropped(spec.image_size)
        return replace(
            spec, preprocessing=with_fit(preprocessing, self.config.pixels.fit or ("whole" if is_whole else "crop"))
        )

    def starting_model(self, spec: ModelSpec, *, keep_head: bool = True) -> Model:
        """Seeded random weights, replaced by those of --init wherever it has them."""
        model = new_model(spec, self.config)
        if self.init:
            self.init_notes = transfer(self.init, model, str(self.config.init), keep_head=keep_head)
        return model

    def predictor(self, network: nn.Module) -> Predictor:
        return Predictor(Model(self.objective.spec, network), self.runtime, self.config.device_batch_size)

    def sampler(self, source: Source, class_ids: Mapping[str, int] | None = None, repeats: int = 1) -> Sampler:
        """Whole batches from one source. They are no larger than it, so that an epoch is at least one step."""
        rows = min(self.config.batch_size, source.count)
        return Sampler(source, rows, self.config.seed, class_ids, repeats, self.config.source.open_shards)

    def start(self) -> None:
        """Slow preparation. Called on every process, once it is known that the run has not finished."""

    def prepare(self, batch: Batch, state: TrainState) -> Batch:
        """On the device, from pixels to what the objective takes. `state` has the step and the EMA network."""
        return self.augmenter(batch)

    def end_step(self) -> None:
        """Called on every process after each update, and before any checkpoint of it."""

    def validate(self, network: nn.Module) -> Validation:
        """Called on every process, with the weights that would be saved."""
        raise NotImplementedError

    def finish(self, folder: RunFolder) -> None:
        """Last changes to the final weights, and measuring them. Called on every process."""

    def report(self, folder: RunFolder) -> Report:
        """What to show beside the curves. Called on every process, with the final weights in place."""
        return Report()

    def unused_settings(self) -> Unused:
        """This method's own settings that cannot act in this run."""
        yield from ()

    def summary(self) -> dict[str, str]:
        """Further lines for the start of the run and the report."""
        return {}

    def identity(self) -> dict[str, str]:
        """Checksums of further inputs, which must be the same for a run to resume."""
        return {}

    def lineage(self) -> dict[str, Any]:
        """Further facts for the model folder and its card. They must hold no local path."""
        return {}
