"""Telling the user which of their settings cannot act. A shipped recipe's are dropped without a word."""

from collections.abc import Iterator
from pathlib import Path

from maekit.common.settings import Settings, flat_fields
from maekit.data.sources.options import FOLDERS
from maekit.objectives.drop_path import SkippingBlock
from maekit.training.gpu import GpuConfig
from maekit.training.method import Unused
from maekit.training.optim.optimiser import later_convolutions
from maekit.training.trainer import Trainer


def notices(trainer: Trainer, given: Settings) -> Iterator[str]:
    checks = (_of_optimiser(trainer), _of_model(trainer), _of_data(trainer), trainer.method.unused_settings())
    reasons = dict(unused for check in checks for unused in check)
    for name, reason in reasons.items():
        if given.get(name) is not None and given[name] is not False:  # a switch that is off is never untrue
            yield f"--{name} has no effect: {reason}."

    schedule = trainer.schedule
    if given.get("batch_size", 0) > schedule.batch_size:
        yield f"--batch_size is cut to the {schedule.batch_size} images that there are."
    if given.get("optim.min_lr", 0) > schedule.peak:
        yield "--optim.min_lr is cut to the peak learning rate, so the rate never falls."
    if "optim.warmup_epochs" in given and schedule.warmup_is_cut:
        yield "--optim.warmup_epochs is cut to a fifth of the run."


def _of_optimiser(trainer: Trainer) -> Unused:
    optim, algorithms = trainer.config.optim, trainer.state.optimiser.names
    if trainer.config.steps:
        yield "epochs", "--steps sets the length"
    if not trainer.config.is_timed:
        yield "minutes", "--steps or --epochs sets the length"
    if optim.lr is not None:
        yield "optim.base_lr", "--optim.lr sets the learning rate"
    if "Muon" not in algorithms:
        yield "optim.muon_momentum", "Muon is not used"
        if optim.name == "muon":
            yield "optim.name", "Muon is for the matrices of transformer blocks, and none are trained, so AdamW is used"
    if "Muon" not in algorithms or not later_convolutions(trainer.method.objective):
        yield "optim.muon_convolutions", "it is for a CNN that Muon trains"
    if "AdamW" not in algorithms:
        yield "optim.betas", "AdamW is not used"
    if optim.schedule == "step":
        yield "optim.min_lr", "the step schedule ends at a tenth of the peak"
    if not trainer.method.objective.head_parameters():
        yield "optim.head_scale", "there is no classification head"


def _of_model(trainer: Trainer) -> Unused:
    spec, modules = trainer.method.objective.spec, list(trainer.method.objective.modules())
    for name in ("patch_size", "window_size"):
        if name not in spec.args:
            yield name, f"{spec.architecture} has no such size"
    if not spec.takes_any_size:
        yield "early_sizes", "it is for a plain ViT or DeiT"
    elif all(size == spec.image_size for _, size in trainer.loader.early_sizes):
        yield "early_sizes", "none is smaller than the image size"
    if not any(getattr(module, "drop_prob", 0) for module in modules):
        yield "drop_path", "this model has no path to drop"
    if not any(isinstance(module, SkippingBlock) for module in modules):
        yield "skip_dropped_paths", "it is for a ViT with --drop_path"
    if not trainer.placement.compiled:
        yield "compile", "only transformer blocks are compiled, and this model has none"
    if not spec.preprocessing.is_8_bit_rgb:
        yield "gpu.nvjpeg", "it is for 8-bit colour"
    if not trainer.runtime.on_gpu:
        for name, _ in flat_fields(GpuConfig, "gpu."):
            yield name, "there is no CUDA device"


def _of_data(trainer: Trainer) -> Unused:
    method = trainer.method
    trained_on = [sampler.source for sampler in method.samplers]
    if method.val is None:
        yield "validate_every", "there are no validation images"
    if all(len(source.shards) == 1 for source in trained_on):
        yield "source.open_shards", "the data is not in several shards"
    has_fields = any(source and source.has_fields for source in [*trained_on, method.val])
    if not has_fields:
        for name in ("image_field", "label_field", "label_separator"):
            yield f"source.{name}", "it is for tables, Hub data sets and other tools' tars"
    table = trainer.config.source.labels
    was_read = any(file.name == Path(table or "").name for file in method.inputs.sources.files)
    if table != FOLDERS and not (was_read and has_fields):
        yield "source.labels", "it is for folders of images, and must name some of them"
    reads_labels = any(sampler.class_ids for sampler in method.samplers) or (
        method.val and (method.objective.spec.classes or method.reads_val_labels)
    )
    if not reads_labels:
        for name in ("label_field", "label_separator", "class_names", "labels", "group_field"):
            yield f"source.{name}", "this run reads no labels"
