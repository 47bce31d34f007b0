from jsonargparse import auto_cli

from benchmarks import accuracy, backbones, cluster, data, finetune, predict, step

if __name__ == "__main__":
    commands = {
        "step": step.main,
        "loader": data.loader,
        "pack": data.pack,
        "manifest": data.manifest,
        "finetune": finetune.main,
        "predict": predict.main,
        "checkpoint": cluster.checkpoint,
        "processes": cluster.processes,
        "backbones": backbones.main,
        "accuracy": accuracy.main,
    }
    auto_cli(commands, as_positional=False, prog="python -m benchmarks")
