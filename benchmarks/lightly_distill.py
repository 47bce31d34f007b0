"""The peer for unlabelled images: lightly-train's default distillation, which leaves a folder that timm opens.

It needs an environment with lightly-train beside maekit: python -m benchmarks.lightly_distill --help
"""

import math
import os
import tempfile
import time
from pathlib import Path

import timm
import torch
from jsonargparse import auto_cli
from timm.models._hub import save_for_hf

import maekit
from benchmarks.timm_finetune import BF16, DEVICE, timm_name
from maekit.runtime.host import keeping_freed_memory

_NO_TELEMETRY = {
    "LIGHTLY_TRAIN_EVENTS_DISABLED": "1",
    "LIGHTLY_DID_VERSION_CHECK": "True",
    "NO_ALBUMENTATIONS_UPDATE": "1",
}
_SIZE, _BATCH = 112, 64  # both models get one tensor, so the size must suit patches of 14 and of 16
_WARM_STEPS, _TIMED_STEPS = 2, 10
_times: list[float] = []


def steps_in(student: str, teacher: str, data: Path, minutes: float, out: Path, pretrained: bool = True) -> None:
    """Write how many steps fit in that time, leaving out start-up."""
    models = _models(student, teacher, pretrained)
    next(models[0].children()).register_forward_hook(_note_time)
    _pretrain(*models, data, _WARM_STEPS + _TIMED_STEPS + 1)
    out.write_text(str(round(60 * minutes * _TIMED_STEPS / (_times[-1] - _times[-1 - _TIMED_STEPS]))))


def _note_time(*_: object) -> None:
    """Not a closure, as the peer pickles the model with its hooks."""
    _times.append(time.perf_counter())


def distill(student: str, teacher: str, data: Path, steps: int, out: Path, pretrained: bool = True) -> None:
    """Without `pretrained`, the student is that of `mae/taught`, with random weights."""
    models = _models(student, teacher, pretrained)
    _pretrain(*models, data, steps)
    if not pretrained:
        models[0].pretrained_cfg["input_size"] = (3, _SIZE, _SIZE)
    save_for_hf(models[0], out, model_args=_shape(pretrained), safe_serialization=True)


def _models(student: str, teacher: str, pretrained: bool) -> tuple[torch.nn.Module, torch.nn.Module]:
    timm.layers.set_fused_attn(DEVICE == "cuda")
    any_size = {"dynamic_img_size": True} if "vit" in student else {}
    return (
        timm.create_model(timm_name(student), pretrained=pretrained, **any_size, **_shape(pretrained)),
        timm.create_model(timm_name(teacher), pretrained=True, img_size=_SIZE),
    )


def _shape(pretrained: bool) -> dict:
    same_grid = {"img_size": _SIZE, "patch_size": 14}
    return {} if pretrained else maekit.mae.recipe("taught")["backbone_args"] | same_grid


def _pretrain(student: torch.nn.Module, teacher: torch.nn.Module, data: Path, steps: int) -> None:
    os.environ.update(_NO_TELEMETRY)
    import lightly_train  # it reads those settings as it is imported

    with tempfile.TemporaryDirectory() as scratch, keeping_freed_memory():
        lightly_train.pretrain(
            out=scratch,
            data=data,
            model=student,
            method_args={"teacher": teacher},
            epochs=math.ceil(steps / (len(list(data.iterdir())) // _BATCH)),
            batch_size=_BATCH,
            num_workers=0 if DEVICE == "cpu" else "auto",
            precision="bf16-mixed" if BF16 else "32-true",
            transform_args={"image_size": (_SIZE, _SIZE)},
            trainer_args={"max_steps": steps},
        )


if __name__ == "__main__":
    auto_cli([steps_in, distill], as_positional=False)
