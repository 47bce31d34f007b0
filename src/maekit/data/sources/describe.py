"""What was understood of the data, in words."""

from collections.abc import Iterator

from maekit.data.sources.source import Dataset, Source

_CLASSES_AT_EACH_END = 3


def describe_splits(name: str, dataset: Dataset) -> Iterator[str]:
    """A split whose count is not known yet is counted when it is opened."""
    if len(dataset.splits) > 1:
        splits = (
            f"{split} {dataset.counts[split]:,}" if split in dataset.counts else split for split in dataset.splits
        )
        yield f"{name}: images by split: {', '.join(splits)}."
    elif dataset.counts:
        yield f"{name}: {sum(dataset.counts.values()):,} images, with no splits."
    for note in dataset.passed_over:
        yield f"{name}: passed over {note}."


def describe_classes(source: Source) -> str:
    if source.label_problem:
        return f"{source.name}: no labels are read. {source.label_problem}"
    counts = source.label_counts
    if not counts.labelled:
        return f"{source.name}: no labels."
    names = list(counts.classes)
    if len(names) > 2 * _CLASSES_AT_EACH_END:
        names[_CLASSES_AT_EACH_END:-_CLASSES_AT_EACH_END] = ["..."]
    smallest, largest = (extreme(counts.classes, key=counts.classes.__getitem__) for extreme in (min, max))
    sizes = f"Smallest: {smallest} ({counts.classes[smallest]:,}). Largest: {largest} ({counts.classes[largest]:,})."
    if smallest == largest:
        sizes = f"Each has {counts.classes[smallest]:,} images."
    return (
        f"{source.name}: {len(counts.classes):,} classes{', several per image' if counts.multi_label else ''}, "
        f"from {source.label_origin}: {', '.join(names)}. {sizes}"
    )
