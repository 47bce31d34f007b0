"""What MAE and SimMIM share as stages."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from maekit.common.console import say
from maekit.common.errors import require
from maekit.common.files import atomic
from maekit.data.augment.augmenter import AugmentConfig, Augmenter, Normaliser
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.digits import DIGITS
from maekit.data.sources.discover import EVALUATION, UNLABELLED, choose_split, open_source, open_splits
from maekit.data.sources.source import Source, joined
from maekit.inference.predictor import Predictor
from maekit.objectives.masking import MaskedObjective
from maekit.objectives.pretrained import draw_reconstructions
from maekit.report.figures import attention_picture
from maekit.report.page import Report
from maekit.runtime.devices import Runtime
from maekit.training.backbone import StartingModel
from maekit.training.config import TrainConfig, has_small_images
from maekit.training.method import Plan, fitted_batch_size
from maekit.training.run import fit
from maekit.training.run_folder import RunFolder
from maekit.training.trainer import Validation

_RECONSTRUCTIONS = 8


@dataclass(frozen=True)
class RepeatConfig:
    """The only augmentation beyond the crop that pretraining uses."""

    repeats: int = 1
    """How many crops of each image a batch holds. They share one decode, which helps where the loader is the limit."""

    def __post_init__(self) -> None:
        require(self.repeats >= 1, "--augment.repeats must be at least 1.")


@dataclass(frozen=True, kw_only=True)
class PretrainConfig(TrainConfig, ABC):
    mask_ratio: float = 0.75
    """The share of each image that is hidden."""
    augment: RepeatConfig = field(default_factory=RepeatConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.mask_ratio < 1, "--mask_ratio must be between 0 and 1.")
        require(self.ema is None, "--ema is for classifiers. In pretraining, the decoder would not match the average.")

    def default_recipe(self) -> str:
        if self.data is None:
            return "digits"
        if self.init:
            return "continued"
        source = open_source(self.data, self.source)
        return "tiny32" if has_small_images(source) else self.recipe_for_photos(source.count)

    @abstractmethod
    def recipe_for_photos(self, count: int) -> str: ...


def open_unlabelled(config: TrainConfig) -> tuple[Source, Source | None]:
    if config.data is None:
        say("No --data was given, so this run uses scikit-learn's handwritten digits.")
    splits = open_splits(DIGITS if config.data is None else config.data, config.source)
    train = choose_split(splits, UNLABELLED)
    if "unlabeled" in splits and "train" in splits:
        train = joined(f"{train.name} and the train split", [splits["train"](), train])
    if config.val is not None:
        return train, open_source(config.val, config.source, EVALUATION)
    return train, splits["validation"]() if "validation" in splits else None


def pretrain(
    stage: str,
    config: PretrainConfig,
    runtime: Runtime,
    start: StartingModel,
    sources: tuple[Source, Source | None],
    objective: MaskedObjective,
) -> RunFolder:
    (train, val), model = sources, start.model
    rows = fitted_batch_size(config, train.count)
    sampler = Sampler(train, rows, config.seed, repeats=config.augment.repeats, lanes=config.source.open_shards)

    def validate(_: nn.Module) -> Validation:
        """A lower loss does not mean better features, so the last weights are kept whatever it says."""
        assert val is not None
        predictor, total = Predictor(model, runtime), torch.zeros(2, dtype=torch.float64, device=runtime.device)
        for batch in predictor.batches(val, None):
            with torch.no_grad(), runtime.autocast():
                total[0] += objective.eval()(batch)["loss"] * len(batch)
                total[1] += len(batch)
        loss, count = runtime.accelerator.reduce(total, "sum")
        return Validation({"val_loss": float(loss / count)}, None)

    def conclude(folder: RunFolder) -> Report:
        predictor, shown = Predictor(model, runtime), val or train
        if runtime.rank:
            return Report()
        picture = draw_reconstructions(objective, predictor, shown, _RECONSTRUCTIONS, config.seed)
        with atomic(folder.path / "reconstructions.png") as scratch:
            picture.save(scratch, "PNG")
        return Report(pictures={"Original, masked and rebuilt": picture, **attention_picture(predictor, shown)})

    prepare = Augmenter(AugmentConfig(), Normaliser(model.spec.mean, model.spec.std, runtime.device))
    plan = Plan(
        stage=stage,
        start=start,
        objective=objective,
        samplers=[sampler],
        prepare=prepare,
        conclude=conclude,
        val=val,
        validate=validate if val else None,
    )
    return fit(config, runtime, plan)


def with_decoder_of_init(start: StartingModel, **changed: torch.Tensor) -> StartingModel:
    assert start.init is not None
    model = replace(start.model, decoder=start.init.decoder | changed)
    return replace(start, model=model, notes=[*start.notes, "decoder kept"])
