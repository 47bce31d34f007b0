"""The `classify` stage: fine-tuning, or training from scratch."""

from maekit.finetune.from_features import FromFeatures
from maekit.finetune.from_labels import ClassifyConfig, FromLabels
from maekit.finetune.self_training import SelfTraining
from maekit.finetune.spread_labels import SpreadLabels
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.stage import Stage


def method_for(config: ClassifyConfig, inputs: Inputs, runtime: Runtime) -> FromLabels:
    if config.takes_no_steps:
        return (FromFeatures if config.unlabeled is None else SpreadLabels)(config, inputs, runtime)
    if config.unlabeled is not None:
        return SelfTraining(config, inputs, runtime)
    return FromLabels(config, inputs, runtime)


classify = Stage("classify", ClassifyConfig, method_for)

if __name__ == "__main__":
    classify.main()
