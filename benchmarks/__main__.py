from jsonargparse import auto_cli

from benchmarks import (
    ablation,
    accuracy,
    auto,
    backbones,
    cluster,
    commands,
    data,
    few_labels,
    finetune,
    gpu,
    loader,
    predict,
    pretraining,
    step,
    time_to_accuracy,
)

BENCHMARKS = {
    "step": step.main,
    "dropped_paths": step.dropped_paths,
    "loader": loader.main,
    "bands": loader.bands,
    "pack": data.pack,
    "manifest": data.manifest,
    "opening": data.opening,
    "many_classes": data.many_classes,
    "finetune": finetune.main,
    "predict": predict.main,
    "one_photo": predict.one_photo,
    "checkpoint": cluster.checkpoint,
    "processes": cluster.processes,
    "backbones": backbones.main,
    "accuracy": accuracy.main,
    "ablation": ablation.main,
    "time_to_accuracy": time_to_accuracy.main,
    "classify": few_labels.classify,
    "classify_time": few_labels.classify_time,
    "auto": auto.main,
    "from_scratch": pretraining.from_scratch,
    "taught": pretraining.taught,
    "probe": few_labels.probe,
    "probe_time": few_labels.probe_time,
    "suggest": few_labels.suggest,
    "commands": commands.main,
    "gpu": gpu.main,
}

if __name__ == "__main__":
    auto_cli(BENCHMARKS, as_positional=False, prog="python -m benchmarks")
