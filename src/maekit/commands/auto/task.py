"""The images that `auto` was given."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from maekit.commands.auto.config import AutoConfig
from maekit.data.sources.holdout import held_out
from maekit.data.sources.source import Source
from maekit.data.sources.sources import Sources

_WANTED_HELD_OUT = 50  # images
_LEAST_SHARE, _LARGEST_SHARE = 0.1, 0.3


@dataclass(frozen=True)
class Task:
    labelled: Source
    val: Source | None
    pool: Source | None
    unlabeled: str | None  # the pool, as a flag names it

    @classmethod
    def of(cls, config: AutoConfig) -> Self:
        sources = Sources(config.source)
        labelled, val = sources.labelled(config.data, config.val, share=0)
        unlabeled = config.unlabeled
        if (
            unlabeled is None
            and sources.unlabelled(config.data).count > sources.open(config.data).label_counts.labelled
        ):
            unlabeled = config.data
        return cls(labelled, val, None if unlabeled is None else sources.unlabelled(unlabeled), unlabeled)

    @property
    def is_multi_label(self) -> bool:
        return any(source.label_counts.multi_label for source in (self.labelled, self.val) if source)

    @cached_property
    def val_share(self) -> float | None:
        """For runs that are too long to cross-validate. Every stage holds out the same images, if any can be spared."""
        share = round(min(_LARGEST_SHARE, max(_LEAST_SHARE, _WANTED_HELD_OUT / self.labelled.count)), 2)
        return share if not self.val and held_out(self.labelled, share).any() else None
