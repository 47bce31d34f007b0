import copy
import math

import pytest
import torch
from samples import VIT, new_model
from timm.optim import Lars as TimmLars

from maekit.objectives.classification import Classification, LabelLoss
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import Runtime
from maekit.training.optim.algorithms import Lars, Muon
from maekit.training.optim.optimiser import Optimiser
from maekit.training.optim.schedule import OptimConfig, Schedule


def moves(make, shapes, decay=0.1):
    """How far three steps on fixed gradients move each parameter."""
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    before, optimiser = copy.deepcopy(parameters), make([{"params": parameters, "lr": 0.1, "weight_decay": decay}])
    optimiser.found_inf = torch.zeros(())
    for _ in range(3):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimiser.step()
    return [(after - first).detach() for after, first in zip(parameters, before, strict=True)]


@pytest.mark.parametrize(("momentum", "dtype"), [(0.95, torch.float32), (0.5, torch.float32), (0.95, torch.bfloat16)])
def test_muon_matches_torch(momentum, dtype):
    shapes = [(16, 48), (48, 16), (16, 48)]
    theirs = moves(lambda groups: torch.optim.Muon(groups, momentum=momentum, adjust_lr_fn="match_rms_adamw"), shapes)
    for ours, reference in zip(moves(lambda groups: Muon(groups, dtype, momentum), shapes), theirs, strict=True):
        assert (ours - reference).norm() < 0.03 * reference.norm()  # torch's works in bf16


def test_muon_moves_a_convolution_as_the_matrix_of_its_filters():
    def muon(groups):
        return Muon(groups, torch.float32)

    torch.testing.assert_close(moves(muon, [(16, 4, 3, 3)])[0].flatten(1), moves(muon, [(16, 36)])[0])


def test_lars_matches_timm():
    """Without decay, as in the linear probe: the two variants of LARS add it in different places."""
    theirs = moves(lambda groups: TimmLars(groups, momentum=0.9, always_adapt=True), [(4, 9)], decay=0)
    torch.testing.assert_close(moves(Lars, [(4, 9)], decay=0), theirs, atol=1e-6, rtol=0)


def optimised(**optim):
    model = new_model(VIT["backbone"], (16, 16), VIT["backbone_args"], classes=("a", "b"))
    objective = Classification(model, LabelLoss())
    return objective, Optimiser(objective, OptimConfig(**optim), Runtime(DeviceConfig(precision="fp32")))


@pytest.mark.parametrize("name", ["adamw", "muon", "lars"])
def test_a_gradient_that_is_not_finite_changes_nothing(name):
    objective, update = optimised(name=name, clip=1.0)
    for bad in (0.0, math.nan, math.inf):
        before = copy.deepcopy([objective.state_dict(), [each.state_dict()["state"] for each in update.algorithms]])
        for parameter in update.parameters:
            parameter.grad = torch.randn_like(parameter)
        update.parameters[5].grad.view(-1)[0] = bad
        assert update.step(0.1).isfinite() == (bad == 0)
        if bad:
            after = [objective.state_dict(), [each.state_dict()["state"] for each in update.algorithms]]
            torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_layer_decay_reaches_the_optimisers_and_muon_takes_only_the_blocks():
    objective, update = optimised(name="muon", layer_decay=0.5, head_scale=4, muon_momentum=0.8)
    assert update.algorithms[1].beta == 0.8
    for parameter in update.parameters:
        parameter.grad = torch.ones_like(parameter)
    update.step(1.0)
    found = {
        id(parameter): (type(each).__name__, group["lr"], group["weight_decay"])
        for each in update.algorithms
        for group in each.param_groups
        for parameter in group["params"]
    }
    named = {name: found[id(parameter)] for name, parameter in objective.network.named_parameters()}
    assert named["head.weight"] == ("AdamW", 4.0, 0.05)
    assert named["blocks.1.mlp.fc1.weight"] == ("Muon", 0.5, 0.05)
    assert named["blocks.0.mlp.fc1.bias"] == ("AdamW", 0.25, 0.0)
    assert named["patch_embed.proj.weight"] == ("AdamW", 0.125, 0.05)
    assert named["pos_embed"] == ("AdamW", 0.125, 0.0)


def test_schedules():
    cosine = Schedule(OptimConfig(base_lr=1.0, warmup_epochs=1), batch_size=512, steps=110, steps_per_epoch=10)
    assert [cosine(step) for step in (0, 9, 10, 60)] == pytest.approx([0.2, 2.0, 2.0, 1.0])
    assert 0 < cosine(109) < 0.001
    linear = Schedule(OptimConfig(lr=1.0, min_lr=0.2, warmup_epochs=1, schedule="linear"), 512, 110, 10)
    assert [linear(step) for step in (10, 35, 109)] == pytest.approx([1.0, 0.8, 0.208])
    stepped = Schedule(OptimConfig(lr=1.0, warmup_epochs=900, schedule="step"), 512, steps=800, steps_per_epoch=1)
    assert [stepped(step) for step in (79, 159, 699, 700)] == pytest.approx([0.5, 1.0, 1.0, 0.1])


@pytest.mark.parametrize("layer_decay", [1.0, 0.5])
@pytest.mark.parametrize("architecture", ["test_vit", "test_resnet", "swin_tiny_patch4_window7_224"])
def test_only_the_weights_of_layers_decay(architecture, layer_decay):
    objective = Classification(new_model(architecture, (32, 32), classes=("a", "b")), LabelLoss())
    (adamw,) = Optimiser(objective, OptimConfig(layer_decay=layer_decay), Runtime(DeviceConfig())).algorithms
    decayed = {id(parameter) for group in adamw.param_groups if group["weight_decay"] for parameter in group["params"]}
    layers = [layer for layer in objective.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]
    assert decayed == {id(layer.weight) for layer in layers}
