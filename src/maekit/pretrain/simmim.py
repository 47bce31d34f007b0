"""The `simmim` stage: masked pretraining of a Swin. Its model and loss are in objectives/simmim.py."""

from dataclasses import dataclass, replace

from maekit.common.errors import require
from maekit.models.spec import Pretraining
from maekit.objectives.simmim import SimMIM
from maekit.pretrain.masked import MaskedPretraining, PretrainConfig
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.stage import Stage

_FEW_IMAGES = 100_000


@dataclass(frozen=True, kw_only=True)
class SimMIMConfig(PretrainConfig):
    """Pretrain a Swin on unlabelled images with SimMIM."""

    mask_ratio: float = 0.6
    """The share of each image that is hidden."""
    hog: float = 0.0
    """The share of the loss that comes from predicting oriented gradients. Pixels have the rest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.mask_ratio < 1, "--mask_ratio must be between 0 and 1.")
        require(0 <= self.hog < 1, "--hog must be at least 0 and below 1.")

    def recipe_for_photos(self, count: int) -> str:
        return "few_images" if count < _FEW_IMAGES else "swin_tiny"


class SimMIMPretraining(MaskedPretraining):
    """Builds a Swin with SimMIM's linear decoder."""

    def __init__(self, config: SimMIMConfig, inputs: Inputs, runtime: Runtime) -> None:
        super().__init__(config, inputs, runtime)
        spec = self.backbone()
        require(spec.is_swin, f"SimMIM needs a Swin, not {spec.architecture}. For a ViT, use `maekit mae`.")
        pretraining = Pretraining(method=SimMIM.method, mask_ratio=config.mask_ratio)
        model = self.starting_model(replace(spec, classes=(), multi_label=False, pretraining=pretraining))
        self.objective = SimMIM(model, config.mask_ratio, config.hog)
        if self.init:
            self.start_decoder(self.init.decoder)


simmim = Stage("simmim", SimMIMConfig, SimMIMPretraining)

if __name__ == "__main__":
    simmim.main()
