"""The `mae` stage: masked-autoencoder pretraining of a ViT."""

from maekit.pretrain.from_pixels import FromPixels, MaeConfig
from maekit.pretrain.from_teacher import FromTeacher
from maekit.pretrain.masked import MaskedPretraining
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.stage import Stage


def method_for(config: MaeConfig, inputs: Inputs, runtime: Runtime) -> MaskedPretraining:
    return (FromTeacher if config.teacher else FromPixels)(config, inputs, runtime)


mae = Stage("mae", MaeConfig, method_for)

if __name__ == "__main__":
    mae.main()
