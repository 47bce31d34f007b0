"""The lines that describe a run, at its start and in its report."""

from collections.abc import Sequence

from maekit.data.batch import Size
from maekit.runtime.devices import Runtime
from maekit.training.config import TrainConfig
from maekit.training.method import Plan
from maekit.training.optim.optimiser import Schedule


def summarise(
    config: TrainConfig,
    runtime: Runtime,
    plan: Plan,
    schedule: Schedule,
    early_sizes: Sequence[tuple[int, Size]],
    parts: list[slice],
    compiled: bool,
) -> dict[str, str]:
    model, spec = plan.start.model, plan.start.model.spec
    classes = f"{len(spec.classes):,}{', multi-label' if spec.multi_label else ''}" if spec.classes else ""
    overrides = ", ".join(f"{name} {value}" for name, value in spec.args.items())
    size_ends = {size: end for end, size in early_sizes} | {spec.image_size: schedule.steps} if early_sizes else {}
    repeats = plan.samplers[0].repeats
    lines = {
        "data": "; ".join(f"{s.source.name}, {s.source.count:,} images" for s in plan.samplers),
        "classes": classes,
        "validation": plan.val and f"{plan.val.name}, {plan.val.count:,} images",
        "model": f"{spec.architecture}{f' ({overrides})' if overrides else ''}, "
        f"{model.parameter_count / 1e6:.1f} M parameters, {spec.image_size[0]} x {spec.image_size[1]} px",
        "init": config.init and "; ".join([config.init, *plan.start.notes]),
        **plan.summary,
        "devices": runtime.describe(),
        "batch": f"{schedule.batch_size}, as {len(parts)} x {parts[0].stop - parts[0].start} on each device"
        + (f", with {repeats} views of each image" if repeats > 1 else ""),
        "schedule": f"{schedule.steps:,} steps ({schedule.steps / schedule.steps_per_epoch:.4g} epochs), "
        f"{config.optim.name}, peak learning rate {schedule.peak:.3g}",
        "sizes": "; ".join(f"{height} x {width} px to step {end:,}" for (height, width), end in size_ends.items()),
        "precision": f"{runtime.precision}, compiled" if compiled else runtime.precision,
    }
    return {name: text for name, text in lines.items() if text}
