"""What MAE and SimMIM share as methods."""

import time
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from accelerate.utils import reduce
from torch import nn

from maekit.common.console import say
from maekit.common.errors import require
from maekit.common.files import atomic
from maekit.data.batch import Batch
from maekit.data.sources.digits import DIGITS
from maekit.data.sources.holdout import groups
from maekit.models.spec import Model
from maekit.objectives.masking import MaskedObjective
from maekit.pretrain.quick_probe import QuickProbe
from maekit.report.figures import attention_picture, reconstructions
from maekit.report.page import Report
from maekit.runtime.devices import Runtime
from maekit.training.config import TrainConfig
from maekit.training.inputs import Inputs
from maekit.training.method import Method, Unused, Validation
from maekit.training.run_folder import RunFolder

_RECONSTRUCTIONS = 8


@dataclass(frozen=True)
class RepeatConfig:
    """The only augmentation beyond the crop that pretraining uses."""

    repeats: int = 1
    """How many crops of each image a batch holds. They share one decode, which helps where the loader is the limit."""

    def __post_init__(self) -> None:
        require(self.repeats >= 1, "--augment.repeats must be at least 1.")


@dataclass(frozen=True, kw_only=True)
class PretrainConfig(TrainConfig):
    augment: RepeatConfig = field(default_factory=RepeatConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.ema is None, "--ema is for classifiers. In pretraining, the decoder would not match the average.")

    def default_recipe(self, inputs: Inputs) -> str:
        if not (source := self.first_source(inputs)):
            return "digits"
        if self.init:
            return "continued"
        return "tiny32" if inputs.are_thumbnails(source) else self.recipe_for_photos(source.count)

    @abstractmethod
    def recipe_for_photos(self, count: int) -> str: ...


class MaskedPretraining(Method):
    """Opens unlabelled images, validates by the loss and a probe, and draws reconstructions."""

    objective: MaskedObjective

    def __init__(self, config: PretrainConfig, inputs: Inputs, runtime: Runtime) -> None:
        super().__init__(config, inputs, runtime)
        if config.data is None:
            say("No --data was given, so this run uses scikit-learn's handwritten digits.")
        data = DIGITS if config.data is None else config.data
        self.samplers = [self.sampler(inputs.sources.unlabelled(data), repeats=config.augment.repeats)]
        self.val = inputs.sources.validation(data, config.val)
        self._probe = self.val and QuickProbe.of(self.val)
        if problem := self.val and self.val.label_problem:
            say(f"There is no probe of the validation images, as their labels cannot be read. {problem}")
        self.reads_val_labels = bool(self._probe or problem)

    @property
    def model(self) -> Model:
        """It remembers the labels that its starting weights or its teacher have learnt from."""
        learnt = [np.empty(0, np.uint64), *(each.backbone_trained_on for each in self.earlier_models)]
        return replace(super().model, trained_on=np.unique(np.concatenate(learnt)))

    def start(self) -> None:
        if self._probe:
            started = time.perf_counter()
            self._top1_at_start = self._probe_top1(self._probe, self.objective.network)
            self.further_validation = time.perf_counter() - started

    def start_decoder(self, weights: dict[str, torch.Tensor]) -> None:
        """From the weights that came with --init, if any did."""
        if not weights:
            self.init_notes.append("the decoder is new")
            return
        fresh = self.objective.extra_weights()
        if len(weights["pred.bias"]) == len(fresh["pred.bias"]):
            self.init_notes.append("decoder kept")
        else:
            weights = weights | {name: fresh[name] for name in ("pred.weight", "pred.bias")}
            self.init_notes.append("decoder kept, with a new last layer for these channels")
        self.objective.load_decoder(weights)

    def validate(self, network: nn.Module) -> Validation:
        """A lower loss does not mean better features, so the last weights are kept whatever it says."""
        assert self.val is not None
        totals = torch.zeros(2, dtype=torch.float64, device=self.runtime.device)
        for batch in self.predictor(network).batches(self.val, None):
            with torch.no_grad(), self.runtime.autocast():
                totals[0] += self.objective.eval()(self.with_targets(batch))["loss"] * len(batch)
                totals[1] += len(batch)
        loss, count = reduce(totals, "sum")
        metrics, note = {"val_loss": float(loss / count)}, f"val_loss {loss / count:.4f}"
        if self._probe:
            metrics |= {"probe_top1": self._probe_top1(self._probe, network), "probe_at_start": self._top1_at_start}
            note += f"  probe {metrics['probe_top1']:.1f}%, from {self._top1_at_start:.1f}%"
        return Validation(metrics, None, note)

    def with_targets(self, batch: Batch) -> Batch:
        """A validation batch, with any targets that the objective cannot take from the pixels."""
        return batch

    def unused_settings(self) -> Unused:
        yield "source.class_names", "pretraining names no classes"
        if not (self._probe and groups(self._probe.source)):
            yield "source.group_field", "no labelled validation image has a group"

    def _probe_top1(self, probe: QuickProbe, network: nn.Module) -> float:
        return self.runtime.on_first(partial(probe.top1, self.predictor(network)))

    def report(self, folder: RunFolder) -> Report:
        if self.runtime.rank:
            return Report()
        predictor = self.predictor(self.objective.network)
        shown = self.val or self.samplers[0].source
        picture = reconstructions(self.objective, predictor, shown, _RECONSTRUCTIONS, self.config.seed)
        with atomic(folder.path / "reconstructions.png") as scratch:
            picture.save(scratch, "PNG")
        return Report(pictures={"Original, masked and rebuilt": picture, **attention_picture(predictor, shown)})
