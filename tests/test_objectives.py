import copy
import math

import numpy as np
import pytest
import scipy.special
import torch
import transformers
from samples import SWIN, VIT, new_model

from maekit.data.batch import Batch
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.convert.keys import from_transformers, under
from maekit.models.folder import save_model
from maekit.models.load import load_model
from maekit.models.spec import Model, ModelSpec, build
from maekit.objectives.classification import Classification, LabelLoss, LinearProbe
from maekit.objectives.distillation import Distillation
from maekit.objectives.logits import training_logits
from maekit.objectives.mae.decoders import DecoderConfig
from maekit.objectives.mae.initialise import initialise_encoder
from maekit.objectives.mae.model import MaskedAutoencoder
from maekit.objectives.mae.positions import sincos_table
from maekit.objectives.masking import patchify, unpatchify
from maekit.objectives.pretrained import masked_objective
from maekit.objectives.simmim import SimMIM
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import Runtime
from maekit.training.optim.schedule import OptimConfig
from maekit.training.state import TrainState

VIT_ARGS = VIT["backbone_args"] | {"patch_size": 4}
SWIN_ARGS = SWIN["backbone_args"] | {"patch_size": 2, "window_size": 4}
DISTILLED_DEIT = "deit_tiny_distilled_patch16_224"
CLASSES = ("a", "b", "c", "d")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_batch(size=(16, 16)):
    return Batch(torch.randn(4, 3, *size), torch.eye(4), torch.arange(4), teacher_logits=20 * torch.eye(4))


def randomised(model):
    """So that no zero bias or unit norm can hide a mistake."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def assert_same_gradients(ours, theirs):
    for name, parameter in [*ours.network.named_parameters(), *ours.decoder.named_parameters("decoder")]:
        if parameter.requires_grad:
            torch.testing.assert_close(parameter.grad, theirs[name], atol=1e-5, rtol=1e-5, msg=name)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("normalised", [True, False])
def test_mae_loss_and_gradients_match_transformers(tmp_path, normalised, fused):
    config = transformers.ViTMAEConfig(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=96,
        decoder_hidden_size=16,
        decoder_num_hidden_layers=2,
        decoder_num_attention_heads=4,
        decoder_intermediate_size=64,
        image_size=24,
        patch_size=4,
        layer_norm_eps=1e-6,
        norm_pix_loss=normalised,
    )
    theirs = randomised(transformers.ViTMAEForPreTraining(config))
    theirs.save_pretrained(tmp_path)
    ours, batch = masked_objective(load_model(str(tmp_path))), random_batch((24, 24))
    Runtime(DeviceConfig()).choose_kernels(ours, training=not fused)
    noise = torch.cat(ours.draw_mask(batch, 36), dim=1).argsort(dim=1).float()
    our_loss, their_loss = ours(batch)["loss"], theirs(batch.images, noise=noise).loss
    torch.testing.assert_close(our_loss, their_loss, atol=1e-5, rtol=0)
    (our_loss + their_loss).backward()
    assert_same_gradients(ours, from_transformers({n: p.grad for n, p in theirs.named_parameters() if p.requires_grad}))


def test_simmim_loss_and_gradients_match_transformers():
    config = transformers.SwinConfig(image_size=32, encoder_stride=4, drop_path_rate=0.0, **SWIN_ARGS)
    theirs, batch = randomised(transformers.SwinForMaskedImageModeling(config)), random_batch((32, 32))

    def renamed(tensors):
        tensors = dict(tensors)
        # Their head orders pixels by channel, row, column; ours by row, column, channel.
        head = {
            p: tensors.pop(f"decoder.0.{p}").unflatten(0, (3, 16)).transpose(0, 1).flatten(0, 1)
            for p in ("weight", "bias")
        }
        return from_transformers(tensors, swin=True) | {
            "decoder.pred.weight": head["weight"].flatten(1),
            "decoder.pred.bias": head["bias"],
            "decoder.mask_token": tensors["swin.embeddings.mask_token"][None],
        }

    ours = SimMIM(new_model(SWIN["backbone"], (32, 32), SWIN_ARGS, drop_path_rate=0.0))
    weights = renamed(theirs.state_dict())
    ours.decoder.load_state_dict(under("decoder.", weights))
    ours.network.load_state_dict({name: tensor for name, tensor in weights.items() if not name.startswith("decoder.")})
    squares = torch.zeros(4, 64, dtype=torch.bool).scatter(1, ours.draw_mask(batch, 64)[1], True).view(4, 8, 8)
    assert squares[0].sum() == math.ceil(0.6 * 64)
    masked = squares.repeat_interleave(2, 1).repeat_interleave(2, 2).flatten(1)
    our_loss, their_loss = ours(batch)["loss"], theirs(batch.images, bool_masked_pos=masked).loss
    torch.testing.assert_close(our_loss, their_loss, atol=1e-5, rtol=0)
    (our_loss + their_loss).backward()
    assert_same_gradients(ours, renamed({name: parameter.grad for name, parameter in theirs.named_parameters()}))


def test_information_crosses_window_borders_only_in_shifted_blocks():
    plain, shifted = build(ModelSpec(SWIN["backbone"], Preprocessing((16, 16)), SWIN_ARGS)).eval().layers[0].blocks

    def reach(block, row, column):
        tokens = torch.randn(1, 8, 8, 16, requires_grad=True)
        block(tokens)[0, row, column].square().sum().backward()
        return {tuple(place) for place in (tokens.grad[0].abs().sum(-1) > 1e-20).nonzero().tolist()}

    def square(first, last):
        return {(row, column) for row in range(first, last) for column in range(first, last)}

    assert reach(plain, 3, 3) == square(0, 4)
    assert reach(shifted, 3, 3) == square(2, 6)
    assert reach(shifted, 0, 0) == square(0, 2)  # and never round the edge of the image


def test_rectangles_have_the_right_grid_and_patches_go_there_and_back():
    vit, images = build(ModelSpec(VIT["backbone"], Preprocessing((32, 128)), VIT_ARGS)), torch.randn(2, 3, 32, 128)
    initialise_encoder(vit)
    table = vit.pos_embed[0, 1:].view(8, 32, 32)
    assert table[5, 9, [0, 8, 16, 24]].tolist() == pytest.approx([math.sin(9), math.cos(9), math.sin(5), math.cos(5)])
    assert table[5, 9, 1].item() == pytest.approx(math.sin(9 / 10000 ** (1 / 8)))
    patches = patchify(images, (4, 4))
    assert torch.equal(patches[0, 33], images[0, :, 4:8, 4:8].permute(1, 2, 0).flatten())
    assert torch.equal(unpatchify(patches, (4, 4), (32, 128)), images)
    assert not sincos_table((8, 32), 32)[0, 0].any()


def contract(name):
    """An objective, and the spec that its model is saved with."""
    decoder = {"kind": "cross" if name == "mae_cross" else "self", "width": 64, "depth": 2, "heads": 2}
    if name.startswith("mae"):
        settings = {"method": "mae", "decoder": decoder, "mask_ratio": 0.75, "norm_pix_loss": True}
        spec = ModelSpec(VIT["backbone"], Preprocessing((16, 16)), VIT_ARGS, pretraining=settings)
    elif name == "simmim":
        spec = ModelSpec(
            SWIN["backbone"], Preprocessing((16, 16)), SWIN_ARGS, pretraining={"method": "simmim", "mask_ratio": 0.6}
        )
    else:
        spec = ModelSpec(
            DISTILLED_DEIT if name == "distill" else VIT["backbone"], Preprocessing((16, 16)), VIT_ARGS, classes=CLASSES
        )
    return objective_of(Model(spec, build(spec, drop_path_rate=0.0))), spec


def objective_of(model):
    if model.decoder:
        return masked_objective(model)
    if settings := model.spec.pretraining:
        return (SimMIM if model.spec.is_swin else MaskedAutoencoder).from_spec(model, settings["mask_ratio"])
    return (Distillation if model.spec.architecture == DISTILLED_DEIT else Classification)(model, LabelLoss())


@pytest.mark.parametrize("name", ["mae", "mae_cross", "simmim", "classify", "distill"])
def test_every_objective_keeps_the_contract(name, tmp_path):
    (objective, spec), batch = contract(name), random_batch()
    first = objective(batch)["loss"]
    first.backward()
    assert [
        n for n, p in objective.named_parameters() if p.requires_grad and (p.grad is None or not p.grad.any())
    ] == []
    assert objective(objective.example_batch(4))["loss"].isfinite()

    objective.zero_grad()
    state = TrainState(objective, OptimConfig(name="muon"), Runtime(DeviceConfig(precision="fp32")))
    for step in range(120):
        objective(batch)["loss"].backward()
        state.update(0.015 * (1 - step / 120))
    last = objective(batch)["loss"]
    assert last < first / 2

    save_model(Model(spec, objective.network, objective.extra_weights()), tmp_path / "m")
    torch.testing.assert_close(objective_of(load_model(str(tmp_path / "m"))).eval()(batch), objective.eval()(batch))


@pytest.mark.parametrize("name", ["mae", "mae_cross", "simmim"])
def test_hidden_pixels_never_reach_the_prediction(name):
    objective, batch = contract(name)[0].eval(), random_batch()
    masked, _ = objective.reconstruct(batch)
    changed = torch.where(masked.isnan(), 9.0, batch.images)
    mask = objective.draw_mask(batch, 16)
    one, other = (objective.predict(images, patchify(images, (4, 4)), *mask) for images in (batch.images, changed))
    assert torch.equal(one, other)


def test_partial_prediction_gives_the_same_pixels_as_full():
    objective, batch = contract("mae_cross")[0], random_batch()
    patches, (visible, hidden) = patchify(batch.images, (4, 4)), objective.draw_mask(batch, 16)
    some, every = (objective.predict(batch.images, patches, visible, wanted) for wanted in (hidden[:, :4], hidden))
    torch.testing.assert_close(some, every[:, :4])


def test_reconstructions_of_normalised_targets_have_natural_colours():
    objective = MaskedAutoencoder(new_model(VIT["backbone"], (16, 16), VIT_ARGS), DecoderConfig("self", 16, 1, 2))
    objective.predict = lambda images, patches, visible, wanted: objective.targets(patches, wanted)
    batch = Batch(3 + 5 * torch.randn(2, 3, 16, 16), torch.zeros(2, 0), torch.arange(2))
    torch.testing.assert_close(objective.reconstruct(batch)[1], batch.images)


class Fixed(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, images):
        return self.outputs


@pytest.mark.parametrize("has_token", [True, False])
@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_distillation_losses_equal_numpy(kind, has_token):
    by_class, by_token, teacher = 2 * np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
    by_token = by_token if has_token else by_class
    label_loss = -scipy.special.log_softmax(by_class, axis=1)[[0, 1], [3, 1]].mean()  # the last two rows have no label
    if kind == "hard":
        teacher_loss = -scipy.special.log_softmax(by_token, axis=1)[range(4), teacher.argmax(1)].mean()
    else:
        p, q = scipy.special.softmax(teacher / 3, axis=1), scipy.special.softmax(by_token / 3, axis=1)
        teacher_loss = 9 * (p * np.log(p / q)).sum(axis=1).mean()

    outputs = (torch.tensor(by_class), torch.tensor(by_token)) if has_token else torch.tensor(by_class)
    targets = torch.cat([torch.eye(5)[[3, 1]], torch.zeros(2, 5)])
    batch = Batch(torch.zeros(4, 3, 1, 1), targets, torch.arange(4), teacher_logits=torch.tensor(teacher))
    loss = Distillation(Model(None, Fixed(outputs)), LabelLoss(), kind, 0.3, 3.0, labelled_share=0.5)(batch)["loss"]
    assert float(loss) == pytest.approx(0.7 * label_loss + 0.3 * teacher_loss, rel=1e-5)


def test_the_linear_probes_norm_is_folded_into_the_plain_model():
    model = new_model("resnet10t", (16, 16), classes=CLASSES)
    network, batch = model.network, random_batch()
    before = copy.deepcopy(network.state_dict())
    probe = LinearProbe(model, LabelLoss()).train()
    probe(batch)
    torch.testing.assert_close(probe.eval()(batch)["loss"], LabelLoss()(network(batch.images), batch.targets))
    assert {name for name, tensor in network.state_dict().items() if not torch.equal(tensor, before[name])} == {
        "fc.weight",
        "fc.bias",
    }


@pytest.mark.parametrize("architecture", [VIT["backbone"], DISTILLED_DEIT, "vit_small_patch14_reg4_dinov2"])
def test_skipping_unread_tokens_changes_no_output_or_gradient(architecture):
    network, images = (
        randomised(new_model(architecture, (16, 16), VIT_ARGS, classes=CLASSES).network),
        torch.randn(3, 3, 16, 16),
    )
    lengths = []
    network.blocks[-1].mlp.register_forward_hook(lambda module, inputs, output: lengths.append(output.shape[1]))
    short, whole = training_logits(network, images), network(images)
    assert lengths == [network.num_prefix_tokens, network.num_prefix_tokens + 16]
    torch.testing.assert_close(short, whole)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), list(network.parameters())) for each in (short, whole))
    )
