"""The `simmim` stage: masked pretraining of a Swin."""

from dataclasses import dataclass, replace
from functools import partial

from maekit.cli.command import Command
from maekit.common.errors import require
from maekit.models.spec import Model, ModelSpec
from maekit.objectives.pretrained import masked_model
from maekit.pretrain.masked import PretrainConfig, open_unlabelled, pretrain, with_decoder_of_init
from maekit.runtime.devices import start_runtime
from maekit.training.backbone import starting_model
from maekit.training.run_folder import RunFolder

_FEW_IMAGES = 100_000


@dataclass(frozen=True, kw_only=True)
class SimMIMConfig(PretrainConfig):
    """Pretrain a Swin on unlabelled images with SimMIM."""

    mask_ratio: float = 0.6
    """The share of each image that is hidden."""

    def recipe_for_photos(self, count: int) -> str:
        return "few_images" if count < _FEW_IMAGES else "swin_tiny"


def run(config: SimMIMConfig) -> RunFolder:
    runtime, sources = start_runtime(config), open_unlabelled(config)
    start = starting_model(config, partial(_encoder_spec, config))
    if start.init and start.init.decoder:
        start = with_decoder_of_init(start)
    return pretrain("simmim", config, runtime, start, sources, masked_model(start.model))


def _encoder_spec(config: SimMIMConfig, spec: ModelSpec, _: Model | None) -> ModelSpec:
    require(spec.is_swin, f"SimMIM needs a Swin, not {spec.architecture}. For a ViT, use `maekit mae`.")
    return replace(
        spec, classes=(), multi_label=False, pretraining={"method": "simmim", "mask_ratio": config.mask_ratio}
    )


simmim = Command("simmim", SimMIMConfig, run)

if __name__ == "__main__":
    simmim.main()
