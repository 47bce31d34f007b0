import pytest
import torch
from processes import ROOT

import maekit
from maekit.cli.recipes import recipe_names
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.optim.optimiser import Optimiser
from maekit.training.setup import make_loader, make_schedule

RECIPES = [(stage, recipe) for stage in maekit.COMMANDS for recipe in recipe_names(stage)]
SHALLOW = {"vit": {"depth": 1}, "deit": {"depth": 1}, "swin": {"depths": [1, 1, 1, 1]}}


@pytest.mark.parametrize(("stage", "recipe"), RECIPES)
def test_every_recipe_builds_and_gives_a_gradient_at_each_size(stage, recipe, colours, trained):
    """With one block of the recipe's width, and two images."""
    command = getattr(maekit, stage)
    flags = {"config": recipe, "data": colours, "batch_size": 2, "precision": "fp32"}
    shipped = command.configure(flags)
    if not shipped.backbone:
        flags["init"] = trained("simmim" if stage == "simmim" else "mae")
    elif not shipped.backbone_args:
        flags["backbone_args"] = SHALLOW.get(shipped.backbone.partition("_")[0], {})
    if stage == "distill" or recipe == "taught":
        flags["teacher"] = trained("vit")
    if stage == "mae":
        flags["decoder"] = {"depth": 1}
    config = command.configure(flags)
    method = command.method_for(config, Inputs(config.source), Runtime(config))
    method.start()
    schedule = make_schedule(method)
    loader = make_loader(method, schedule.steps)
    optimiser = Optimiser(method.objective, config.optim, method.runtime)
    for step in {0, schedule.steps - 1}:
        batch = method.prepare(loader.build((max(0, step), slice(0, 2))), None)
        optimiser.backward(method.objective(batch)["loss"])
        assert 0 < optimiser.step(schedule.peak) < torch.inf
    assert batch.images.shape[2:] == method.objective.spec.image_size
    assert 1e6 < method.model.parameter_count < 3e6 or "tiny32" not in recipe


def test_the_table_of_recipes_lists_each_once():
    listed = [
        line.split("|")[1].strip(" `")
        for line in (ROOT / "docs/recipes.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    assert sorted(name for name in listed if "/" in name) == sorted(f"{stage}/{recipe}" for stage, recipe in RECIPES)
