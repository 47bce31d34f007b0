"""The lines that describe a run, at its start and in its report. They are read from what was built."""

from maekit.training.trainer import Trainer


def summarise(trainer: Trainer) -> dict[str, str]:
    method, runtime = trainer.method, trainer.runtime
    spec = method.objective.spec
    lines = {
        "data": "; ".join(f"{each.source.name}, {each.source.count:,} images" for each in method.samplers),
        "classes": spec.classes and f"{len(spec.classes):,}{', multi-label' if spec.multi_label else ''}",
        "validation": method.val and f"{method.val.name}, {method.val.count:,} images",
        "model": _model(trainer),
        "pixels": spec.preprocessing.describe(),
        "init": method.config.init and "; ".join([method.config.init, *method.init_notes]),
        **method.summary(),
        "devices": runtime.describe(),
        "batch": trainer.schedule.steps and _batch(trainer),
        "schedule": trainer.schedule.steps and _schedule(trainer),
        "sizes": _sizes(trainer),
        "precision": trainer.placement.precision + (", compiled" if trainer.placement.compiled else ""),
    }
    return {name: text for name, text in lines.items() if text}


def _model(trainer: Trainer) -> str:
    model = trainer.method.model
    overrides = ", ".join(f"{name} {value}" for name, value in model.spec.args.items())
    name = f"{model.spec.architecture} ({overrides})" if overrides else model.spec.architecture
    height, width = model.spec.image_size
    return f"{name}, {model.parameter_count / 1e6:.1f} M parameters, {height} x {width} px"


def _batch(trainer: Trainer) -> str:
    microbatches = trainer.placement.microbatches
    rows = microbatches[0].stop - microbatches[0].start
    text = f"{trainer.schedule.batch_size}, as {len(microbatches)} x {rows} on each device"
    repeats = trainer.method.samplers[0].repeats
    return f"{text}, with {repeats} views of each image" if repeats > 1 else text


def _schedule(trainer: Trainer) -> str:
    schedule = trainer.schedule
    return (
        f"{schedule.steps:,} steps ({schedule.steps / schedule.steps_per_epoch:.4g} epochs), "
        f"{' and '.join(trainer.state.optimiser.names)}, "
        f"peak learning rate {schedule.peak:.3g} after {schedule.warmup_steps:,} steps"
    )


def _sizes(trainer: Trainer) -> str:
    loader = trainer.loader
    if not loader.early_sizes:
        return ""
    ends = {size: end for end, size in loader.early_sizes} | {loader.preprocessing.size: trainer.schedule.steps}
    return "; ".join(f"{height} x {width} px to step {end:,}" for (height, width), end in ends.items())
