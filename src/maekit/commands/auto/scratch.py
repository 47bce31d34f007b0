"""The route without outside weights: pretrain, fine-tune, self-train, and distil from a small CNN where that helps."""

from dataclasses import dataclass, field
from typing import Any

from maekit.commands.auto.routes import ITSELF, Route, choose_route, favouring_both, teacher_flags
from maekit.commands.auto.stages import Stages
from maekit.commands.auto.task import Task
from maekit.common.settings import Settings
from maekit.finetune.classify import classify
from maekit.finetune.distill import distill
from maekit.finetune.from_labels import FEW_LABELS
from maekit.pretrain.mae import mae
from maekit.pretrain.simmim import simmim
from maekit.training.compilation import WORK_PER_MINUTE
from maekit.training.inputs import THUMBNAIL_SIDE
from maekit.training.run_folder import RunFolder
from maekit.training.sizes import sizes_for, typical_side
from maekit.training.stage import Stage

_PRETRAINING, _FINE_TUNING, _CNN, _CNN_SELF_TRAINING = 0.3, 0.1, 0.12, 0.18  # shares of the time
_WORK_FOR_FULL_SIZE = 4e12  # images times parameters: about a minute of a GPU, or six hours of a small CPU
_FOR_FEW_LABELS = {"batch_size": 64, "crop.min_scale": 0.4}
_MOSTLY_TAUGHT = {"alpha": 0.85, "unlabeled_share": 0.875, "optim.schedule": "linear", "optim.warmup_epochs": 0.05}
_SELF_TRAINING = {"optim.lr": 3e-3, "optim.warmup_epochs": 0.1, "label_smoothing": 0.1, "ema": 0.97}


@dataclass(frozen=True)
class Plan:
    """Flags for each stage. Where there are none, the stage chooses a recipe that suits the data."""

    cnn: Settings
    pretraining: Settings = field(default_factory=dict)
    fine_tuning: Settings = field(default_factory=dict)
    self_training: Settings = field(default_factory=dict)
    distillation: Settings = field(default_factory=dict)


def train(stages: Stages, task: Task) -> tuple[RunFolder, list[Route]]:
    def run(stage: Stage[...], name: str, share: float | None, **flags: Any) -> RunFolder:
        length = {"minutes": stages.share(share), "score_test": False} if share else {"minutes": stages.rest()}
        return stages.run_on_labels(stage, name, **flags, val_share=task.val_share, **length)

    config, runtime = stages.config, stages.runtime
    is_swin = config.backbone == "swin"
    work = stages.decided("work", lambda: config.minutes * WORK_PER_MINUTE[runtime.device.type] * runtime.world_size)
    plan = make_plan(task, is_swin, work)

    pretraining = {"data": task.unlabeled or config.data, "minutes": stages.share(_PRETRAINING), **plan.pretraining}
    encoder = stages.run(simmim if is_swin else mae, "pretrained", val=config.val, **pretraining)
    fine_tuned = run(classify, "fine-tuned", _FINE_TUNING, init=str(encoder.path), **plan.fine_tuning)
    cnn = run(classify, "cnn", _CNN, **plan.cnn)

    teachers, routes = choose_route("small CNN", cnn, fine_tuned, favouring_both)
    student = {"init": str(fine_tuned.path), "unlabeled": task.unlabeled}
    if task.pool and not task.is_multi_label:
        if teachers == ITSELF:
            return run(classify, "self-trained", None, **student, **plan.self_training), routes
        if task.val or task.val_share:  # else only the CNN as it is has a score to pass on
            start = {"init": str(cnn.path), "unlabeled": task.unlabeled}
            cnn = run(classify, "cnn-self-trained", _CNN_SELF_TRAINING, **start, **plan.cnn, **_SELF_TRAINING)
    teaching = teacher_flags(teachers, cnn, fine_tuned)
    return run(distill, "distilled", None, **teaching, **student, **plan.distillation), routes


def make_plan(task: Task, is_swin: bool, work: float) -> Plan:
    """A short run learns most with a model of about a million parameters, on images of at most 64 pixels."""
    side = typical_side(task.labelled) or THUMBNAIL_SIDE
    few = _FOR_FEW_LABELS if task.labelled.count < FEW_LABELS else {}
    if work >= _WORK_FOR_FULL_SIZE and side > THUMBNAIL_SIDE:
        return Plan(cnn={"config": "small_cnn", "image_size": 96, **few})

    pretraining = {"config": "tiny32" if is_swin else "tiny32_fast"}
    sizes = {"image_size": 32} | sizes_for(side, (simmim if is_swin else mae).recipe(pretraining["config"]))
    size = sizes["image_size"]
    fine_tuning = {"config": "tiny32_swin" if is_swin else "tiny32_fast", "image_size": size, **few}
    if not is_swin:
        fine_tuning["early_sizes"] = [early * size // 32 for early in classify.recipe("tiny32_fast")["early_sizes"]]
    return Plan(
        cnn={"config": "small_cnn", **few},
        pretraining=pretraining | sizes,
        fine_tuning=fine_tuning,
        self_training=fine_tuning | _SELF_TRAINING | {"optim.lr": 1e-3},
        distillation={"config": "tiny32", "image_size": size, **few, **_MOSTLY_TAUGHT},
    )
