from jsonargparse import auto_cli

from benchmarks import (
    ablation,
    accuracy,
    backbones,
    cluster,
    data,
    finetune,
    loader,
    predict,
    step,
    time_to_accuracy,
    width,
)

if __name__ == "__main__":
    commands = {
        "step": step.main,
        "dropped_paths": step.dropped_paths,
        "loader": loader.main,
        "pack": data.pack,
        "manifest": data.manifest,
        "finetune": finetune.main,
        "predict": predict.main,
        "checkpoint": cluster.checkpoint,
        "processes": cluster.processes,
        "backbones": backbones.main,
        "accuracy": accuracy.main,
        "ablation": ablation.main,
        "time_to_accuracy": time_to_accuracy.main,
        "width": width.main,
    }
    auto_cli(commands, as_positional=False, prog="python -m benchmarks")
