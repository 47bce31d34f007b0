"""The `classify` stage: fine-tuning, or training from scratch."""

import copy
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from torch import Tensor, nn

from maekit.common.errors import MaekitError, require
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.source import Source
from maekit.finetune.cross_validation import cross_validate, plan_folds
from maekit.finetune.supervised import SupervisedConfig, SupervisedMethod, numbered_classes
from maekit.inference.estimates import Score
from maekit.inference.features import labelled_features, share_features
from maekit.inference.logistic import LinearHead, standardisation
from maekit.inference.measure import measure_from_features, measure_scores
from maekit.inference.metrics import Metrics
from maekit.inference.probes import fit_probe, probe_folds
from maekit.inference.scores import Scores
from maekit.models.spec import ModelSpec
from maekit.objectives.classification import Classification, LinearProbe
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.method import Unused
from maekit.training.run_folder import RunFolder
from maekit.training.stage import Stage

_FEW_IMAGES = 10_000
_FEW_LABELS = 2000  # with more, a tenth can be spared, and is enough for a score
_MOST_PROBED = 100_000
_STARTING_L2 = 100.0  # a cautious head, which leaves the backbone something to learn


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(SupervisedConfig):
    """Fine-tune a backbone to your classes, or train one from scratch."""

    pool: Literal["avg", "token"] | None = None
    """What a ViT's head reads. By default the mean of the patches if --init has no head, else as the model has it."""
    freeze_backbone: bool = False
    """Train only the head."""
    probe_start: bool = False
    """Start a new head from a linear probe of the starting weights. With --epochs 0, that probe is the result."""
    folds: int | None = None
    """With under 2,000 labels and no validation images, train on them all, and cross-validate in this many folds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.folds is None or self.folds >= 2, "--folds must be at least 2, or null to hold images out.")

    @property
    def may_skip_training(self) -> bool:
        return self.probe_start and self.epochs == 0

    def default_recipe(self, inputs: Inputs) -> str:
        source = inputs.sources.open(self.required_data())
        if self.init and self.freeze_backbone:
            return "frozen_probe" if source.count < _MOST_PROBED else "frozen"
        if inputs.are_thumbnails(source, self.init):
            return "tiny32" if self.init else "tiny32_plain"
        if not self.init:
            return "from_scratch"
        return "few_images" if source.count < _FEW_IMAGES else "many_images"

    def required_data(self) -> str:
        if self.data is None:
            raise MaekitError("Name the labelled images with --data. `--data digits` tries the embedded ones.")
        return self.data


class Classify(SupervisedMethod):
    """Gives the backbone a head for the data's classes, and trains all of it or only the head."""

    config: ClassifyConfig
    objective: Classification | LinearProbe

    def __init__(self, config: ClassifyConfig, inputs: Inputs, runtime: Runtime) -> None:
        super().__init__(config, inputs, runtime)
        require(config.init or not config.freeze_backbone, "--freeze_backbone needs trained weights from --init.")
        require(config.init or config.epochs != 0, "--epochs 0 needs trained weights from --init.")
        self.folds: list[np.ndarray] = []
        self.probe_scores: Scores | None = None
        self.train = self.open_labelled(config.required_data())
        self.samplers = self._samplers()

        spec = self.backbone()
        if spec.is_plain_vit and (pool := self._pool()):
            spec = replace(spec, args=spec.args | {"global_pool": pool})
        spec = self.classifier_spec(spec, list(self.train.label_counts.classes), self.is_multi_label(self.train))
        self.objective = self._objective(spec)

    def plans_cross_validation(self, train: Source) -> bool:
        if self.config.folds and train.count < _FEW_LABELS:
            self.folds = plan_folds(train, self.config.folds, self.learnt_before)
        return bool(self.folds)

    def start(self) -> None:
        if not self._starts_from_probe:
            return
        predictor, objective = self.predictor(self.objective.network), self.objective

        def fit() -> tuple[LinearHead, list[Tensor], Scores | None]:
            l2 = None if self.config.freeze_backbone else _STARTING_L2
            features = labelled_features(predictor, self.train, objective.spec)
            folds = np.full(self.train.count, -1) if l2 else probe_folds(self.train, self.learnt_before)
            probe = fit_probe(features, folds, objective.spec.multi_label, l2)
            statistics = [part.cpu() for part in standardisation(features)]
            return probe.head.on_host(), statistics, probe.held_out and probe.held_out.to("cpu")

        share_features(predictor, self.train)
        head, (mean, scale), self.probe_scores = self.runtime.on_first(fit)
        head = replace(head, bias=head.bias - objective.label_loss.offset.cpu())
        head.put_into(objective.network)
        if isinstance(objective, LinearProbe):
            objective.start_from(head.weight, head.bias, mean, scale)

    def measure(self, source: Source, network: nn.Module | None = None) -> Metrics:
        if not self.config.freeze_backbone or self.config.ema or not self.config.probe_start:
            return super().measure(source, network)
        predictor = self.predictor(self.objective.network)
        share_features(predictor, source)
        return measure_from_features(predictor, source)

    def held_out_score(self, folder: RunFolder) -> Score | None:
        if not self.folds:
            return super().held_out_score(folder)
        if self.config.epochs == 0 and self.probe_scores:  # the probe is the result, and has folds of its own
            scores = replace(
                self.probe_scores, logits=self.probe_scores.logits - self.objective.label_loss.offset.cpu()
            )
        else:
            scores = cross_validate(self, self.train, self.folds, self._on_part, folder)
        return Score(
            "cross-validation", self.train, measure_scores(scores, self.objective.spec, self.train, self.runtime)
        )

    def summary(self) -> dict[str, str]:
        runs = f", in {len(self.folds)} further run(s)" if self.config.epochs != 0 else ""
        return {"score": f"by cross-validation{runs}"} if self.folds else {}

    def unused_settings(self) -> Unused:
        yield from super().unused_settings()
        if not self.objective.spec.is_plain_vit:
            yield "pool", "it is for a plain ViT"
        if not self._starts_from_probe:
            yield "probe_start", "it is for a new head on the weights of --init"
        if not self.folds:
            yield "folds", "it is for under 2,000 labels without validation images"
        if self.config.freeze_backbone:
            for name in ("drop_path", "skip_dropped_paths", "optim.layer_decay", "activation_checkpointing"):
                yield name, "the backbone is frozen"

    @property
    def _starts_from_probe(self) -> bool:
        if not self.config.probe_start or not self.init:
            return False
        return self.config.freeze_backbone or sorted(self.init.spec.classes) != sorted(self.objective.spec.classes)

    def _on_part(self, train: Source) -> Self:
        """This run from its beginning, with only some of the labels."""
        part = copy.copy(self)
        part.train = train
        part.samplers = part._samplers()
        part.objective = part._objective(self.objective.spec)
        return part

    def _samplers(self) -> list[Sampler]:
        return [self.sampler(self.train, numbered_classes(self.train), self.config.augment.repeats)]

    def _objective(self, spec: ModelSpec) -> Classification | LinearProbe:
        model = self.starting_model(spec, keep_head=not self.config.freeze_backbone)
        objective_type = LinearProbe if self.config.freeze_backbone else Classification
        return objective_type(model, self.label_loss(spec, self.train))

    def _pool(self) -> str | None:
        """An encoder's class token was never trained to sum up the image."""
        from_encoder = self.init and not self.init.spec.classes and not self.config.freeze_backbone
        return self.config.pool or ("avg" if from_encoder else None)


classify = Stage("classify", ClassifyConfig, Classify)

if __name__ == "__main__":
    classify.main()
