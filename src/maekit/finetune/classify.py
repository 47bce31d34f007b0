"""The `classify` stage: fine-tuning, or training from scratch."""

from dataclasses import dataclass
from typing import Literal

from maekit.cli.command import Command
from maekit.common.errors import MaekitError, require
from maekit.data.sources.discover import open_labelled, open_source
from maekit.finetune import supervised
from maekit.inference.predictor import Predictor
from maekit.models.spec import Model, ModelSpec
from maekit.objectives.classification import Classification, LinearProbe
from maekit.report.figures import classifier_findings
from maekit.report.page import Report
from maekit.runtime.devices import start_runtime
from maekit.training.backbone import starting_model, suits_tiny32
from maekit.training.method import Plan, fitted_batch_size
from maekit.training.run import fit
from maekit.training.run_folder import RunFolder

_FEW_IMAGES = 10_000


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(supervised.SupervisedConfig):
    """Fine-tune a backbone to your classes, or train one from scratch."""

    pool: Literal["avg", "token"] | None = None
    """What a ViT's head reads. By default the mean of the patches if --init has no head, else as the model has it."""
    freeze_backbone: bool = False
    """Train only the head."""

    def default_recipe(self) -> str:
        source = open_source(_data(self), self.source)
        if suits_tiny32(self, source):
            return "tiny32" if self.init and not self.freeze_backbone else "tiny32_plain"
        if not self.init:
            return "from_scratch"
        return "frozen" if self.freeze_backbone else "few_images" if source.count < _FEW_IMAGES else "many_images"


def run(config: ClassifyConfig) -> RunFolder:
    require(config.init or not config.freeze_backbone, "--freeze_backbone needs trained weights from --init.")
    runtime = start_runtime(config)
    train, val = open_labelled(_data(config), config.val, config.source, config.val_share)
    classes = list(train.label_counts.classes)

    def classifier_spec(spec: ModelSpec, init: Model | None) -> ModelSpec:
        new_head = init and not init.spec.classes and not config.freeze_backbone
        pool = (config.pool or ("avg" if new_head else None)) if spec.is_plain_vit else None
        return supervised.with_head(spec, classes, supervised.is_multi_label(config, train, val), pool)

    start = starting_model(config, classifier_spec, keep_head=not config.freeze_backbone)
    model, spec = start.model, start.model.spec
    kind = LinearProbe if config.freeze_backbone else Classification
    objective = kind(model.network, supervised.label_loss(config, spec, train))
    validator = supervised.Validator(spec, val, runtime, config.balance) if val else None

    def conclude(_: RunFolder) -> Report:
        metrics = validator.measure(model.network) if validator else None
        return classifier_findings(Predictor(model, runtime), val or train, metrics)

    sampler = supervised.labelled_sampler(config, train, fitted_batch_size(config, train.count))
    plan = Plan(
        stage="classify",
        start=start,
        objective=objective,
        samplers=[sampler],
        prepare=supervised.augmenter(config, spec, runtime),
        conclude=conclude,
        val=val,
        validate=validator,
    )
    return fit(config, runtime, plan)


def _data(config: ClassifyConfig) -> str:
    if config.data is None:
        raise MaekitError("Name the labelled images with --data. `--data digits` tries the embedded ones.")
    return config.data


classify = Command("classify", ClassifyConfig, run)

if __name__ == "__main__":
    classify.main()
