"""A score for a model that learnt from every label: the same run again without each fold, scored on that fold."""

import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file

from maekit.common.console import say
from maekit.common.files import atomic
from maekit.data.sources.holdout import assign_folds
from maekit.data.sources.source import Source
from maekit.finetune.supervised import SupervisedMethod
from maekit.inference.scores import Scores
from maekit.models.folder import save_weights
from maekit.training.run_folder import RunFolder
from maekit.training.trainer import Trainer

_ENOUGH_SCORED = 200  # images, after which further folds are not worth their time


def plan_folds(source: Source, count: int, learnt_before: np.ndarray) -> list[np.ndarray]:
    """A mask of the images that each run holds out."""
    folds = assign_folds(source, count, learnt_before)
    masks: list[np.ndarray] = []
    for fold in np.unique(folds[folds >= 0]):
        if np.sum(masks) < _ENOUGH_SCORED:
            masks.append(folds == fold)
    return masks


def cross_validate(
    method: SupervisedMethod,
    source: Source,
    folds: list[np.ndarray],
    method_for: Callable[[Source], SupervisedMethod],
    folder: RunFolder,
) -> Scores:
    """Each fold's scores are stored, and an unfinished fold resumes like any run."""
    runtime, parts = method.runtime, []
    say(f"Training {len(folds)} more time(s), to score {np.sum(folds):,} images with models that never saw them.")
    for number, held in enumerate(folds, 1):
        run, file = RunFolder(folder.folds / str(number)), folder.folds / f"{number}.safetensors"
        if not runtime.on_first(file.exists):
            trial = method_for(source.select(~held))
            trainer = Trainer(f"fold {number}/{len(folds)}", trial, run)
            if method.config.is_timed:
                trainer.set_length(math.ceil(runtime.on_first(folder.plan)["steps"] * np.mean(~held)))
            trainer.train(lambda _: None)
            scores = trial.measure(source.select(held)).sample
            if runtime.rank == 0:
                with atomic(file) as scratch:
                    save_weights(asdict(scores), scratch)
                shutil.rmtree(run.path)
        scores = Scores(**runtime.on_first(partial(load_file, file)))
        parts.append(replace(scores, positions=torch.from_numpy(np.flatnonzero(held))[scores.positions]))
    return Scores.joined(parts)
