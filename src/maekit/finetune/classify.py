"""The `classify` stage: fine-tuning, or training from scratch."""

from dataclasses import dataclass, replace
from typing import Literal

from maekit.common.errors import MaekitError, require
from maekit.finetune.supervised import SupervisedConfig, SupervisedMethod, numbered_classes
from maekit.objectives.classification import Classification, LinearProbe
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.method import Unused
from maekit.training.stage import Stage

_FEW_IMAGES = 10_000


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(SupervisedConfig):
    """Fine-tune a backbone to your classes, or train one from scratch."""

    pool: Literal["avg", "token"] | None = None
    """What a ViT's head reads. By default the mean of the patches if --init has no head, else as the model has it."""
    freeze_backbone: bool = False
    """Train only the head."""

    def default_recipe(self, inputs: Inputs) -> str:
        source = inputs.sources.open(self.required_data())
        if inputs.are_thumbnails(source, self.init):
            return "tiny32" if self.init and not self.freeze_backbone else "tiny32_plain"
        if not self.init:
            return "from_scratch"
        if self.freeze_backbone:
            return "frozen"
        return "few_images" if source.count < _FEW_IMAGES else "many_images"

    def required_data(self) -> str:
        if self.data is None:
            raise MaekitError("Name the labelled images with --data. `--data digits` tries the embedded ones.")
        return self.data


class Classify(SupervisedMethod):
    """Gives the backbone a head for the data's classes, and trains all of it or only the head."""

    config: ClassifyConfig

    def __init__(self, config: ClassifyConfig, inputs: Inputs, runtime: Runtime) -> None:
        super().__init__(config, inputs, runtime)
        require(config.init or not config.freeze_backbone, "--freeze_backbone needs trained weights from --init.")
        train, self.val = inputs.sources.labelled(config.required_data(), config.val, config.val_share)
        ids = numbered_classes(train)
        self.samplers = [self.sampler(train, ids, config.augment.repeats)]

        spec = self.backbone()
        if spec.is_plain_vit and (pool := self._pool()):
            spec = replace(spec, args=spec.args | {"global_pool": pool})
        spec = self.classifier_spec(spec, list(ids), self.is_multi_label(train))
        model = self.starting_model(spec, keep_head=not config.freeze_backbone)
        objective_type = LinearProbe if config.freeze_backbone else Classification
        self.objective = objective_type(model, self.label_loss(spec, train))

    def unused_settings(self) -> Unused:
        yield from super().unused_settings()
        if not self.objective.spec.is_plain_vit:
            yield "pool", "it is for a plain ViT"
        if self.config.freeze_backbone:
            for name in ("drop_path", "skip_dropped_paths", "optim.layer_decay", "activation_checkpointing"):
                yield name, "the backbone is frozen"

    def _pool(self) -> str | None:
        """An encoder's class token was never trained to sum up the image."""
        from_encoder = self.init and not self.init.spec.classes and not self.config.freeze_backbone
        return self.config.pool or ("avg" if from_encoder else None)


classify = Stage("classify", ClassifyConfig, Classify)

if __name__ == "__main__":
    classify.main()
