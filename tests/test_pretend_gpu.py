"""What can be known of a GPU run without a GPU: where tensors lie, what waits, and how much is launched."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from pretend_gpu import GPU, pretend_gpu, tally
from processes import on_ranks
from samples import assert_same_weights, train

import maekit
from maekit.data.images.geometry import Box
from maekit.data.loading.device_crop import crop_into
from maekit.data.loading.views import Crop
from maekit.objectives.drop_path import TensorDropPath
from maekit.training.optim import algorithms
from maekit.training.trainer import Trainer

HEAVY = {"augment": {"operations": 2, "mixup": 0.8, "cutmix": 1.0, "erase": 0.25}, "ema": 0.9, "drop_path": 0.1}


def on_pretend_gpu(function, *args, **kwargs):
    return on_ranks(1, _pretending, function, *args, **kwargs)[0]


def _pretending(function, *args, **kwargs):
    with pretend_gpu():
        return function(*args, **kwargs)


def watched_steps(*args, **changes):
    """The operations and waits of each step but the first, which sets up, and the last, which logs."""
    train_step, seen = Trainer.train_step, []

    def watched(self, batches):
        tally.clear()
        train_step(self, batches)
        seen.append((tally.operations, dict(tally.waits)))

    Trainer.train_step = watched
    assert train(*args, steps=4, log_every=9, validate_every=9, workers=0, **changes).model.exists()
    return seen[1:-1]


@pytest.mark.parametrize(
    ("stage", "changes", "ceiling"),
    [
        ("mae", {"decoder": {"kind": "cross", "hog": 0.5}}, 840),
        ("mae", {"teacher": "vit"}, 900),
        ("simmim", {}, 760),
        ("simmim", {"hog": 0.5}, 900),
        ("classify", HEAVY, 600),
        ("distill", {"cache": {"views": 1}, "seed": 17}, 520),
        ("distill", {"teacher_once": True, **HEAVY}, 700),
        ("classify", {"unlabeled": "digits"}, 600),
    ],
)
def test_a_stage_mixes_no_devices_and_its_steps_never_wait(stage, changes, ceiling, colours, trained, tmp_path):
    teacher = {"teacher": str(trained("vit").path)} if stage == "distill" or "teacher" in changes else {}
    for operations, waits in on_pretend_gpu(watched_steps, stage, colours, tmp_path, **changes | teacher):
        assert not waits
        assert 0 < operations <= ceiling


def infer(model, data, folder):
    common = {"model": model, "data": data, "precision": "fp32", "workers": 0}
    maekit.predict(**common, out=folder / "predictions.csv")
    maekit.embed(**common, out=folder / "features.parquet")
    maekit.suggest(**common, out=folder / "suggestions.csv")
    maekit.probe(**common, out=folder / "probe")
    maekit.classify(init=model, data=data, freeze_backbone=True, precision="fp32", workers=0, out=folder / "frozen")
    return maekit.evaluate(**common).top1, maekit.probe(**common).linear_top1, tally.operations > 0


def test_inference_mixes_no_devices(trained, colours, tmp_path):
    assert on_pretend_gpu(infer, trained("vit"), colours, tmp_path) == (100, 100, True)


def planted_faults():
    values = torch.ones(3, device=GPU)
    with pytest.raises(RuntimeError, match="mixes"):
        values + torch.ones(3)
    tally.clear()
    return values.sum().item(), len(values[values > 0]), len(values.cpu()), tally.waits.total()


def test_the_pretence_finds_planted_faults():
    assert on_pretend_gpu(planted_faults) == (3, 3, 3, 3)


def muon_operations():
    algorithms._STACKED_ELEMENTS //= 24**2  # ViT-B's matrices and a CPU's limit, shrunk alike
    shapes = [(96, 32), (32, 32), (128, 32), (32, 128)] * 12
    weights = [torch.ones(shape, device=GPU) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    muon = algorithms.Muon([{"params": weights, "weight_decay": 0.05}], torch.float32)
    muon.found_inf = torch.zeros((), device=GPU)
    muon.step()
    tally.clear()
    muon.step()
    return tally.operations


def test_muon_for_vit_base_takes_few_operations():
    assert 0 < on_pretend_gpu(muon_operations) <= 250


def test_two_processes_share_muon_and_give_the_result_of_one(colours, tmp_path):
    on_ranks(2, train, "mae", colours, tmp_path / "two", optim={"name": "muon"})
    assert_same_weights(tmp_path / "two", train("mae", colours, tmp_path / "one", optim={"name": "muon"}).path, 2e-4)


def random_crops(count):
    chance = np.random.default_rng(0)
    pictures = [chance.integers(256, size=(*chance.integers(9, 60, 2), 3), dtype=np.uint8) for _ in range(count)]
    corners = chance.integers(4, size=(count, 4))
    boxes = [
        Box(*cut[:2], len(p) - cut[2], p.shape[1] - cut[3]) for p, cut in zip(pictures, corners.tolist(), strict=True)
    ]
    return pictures, [(count - 1 - index, index, Crop(box, index % 3 == 0)) for index, box in enumerate(boxes)]


@pytest.mark.parametrize(
    "layout", [torch.clone, torch.Tensor.contiguous, lambda p: p.contiguous() if p.numel() % 2 else p]
)
def test_batched_crops_are_pillows(layout):
    pictures, crops = random_crops(140)
    images = torch.zeros(140, 3, 16, 24, dtype=torch.uint8)
    crop_into(images, [layout(torch.from_numpy(picture).permute(2, 0, 1)) for picture in pictures], crops)
    for row, index, crop in crops:
        top, left, bottom, right = crop.box
        for channel in range(3):
            part = Image.fromarray(pictures[index][top:bottom, left:right, channel].astype("float32"))
            expected = np.array(part.resize((24, 16), Image.Resampling.BICUBIC)).clip(0, 255)
            assert np.abs(images[row, channel].numpy() - expected[:, :: -1 if crop.mirrored else 1]).max() < 0.51


def crop_operations():
    pictures, crops = random_crops(512)
    decoded = [torch.from_numpy(picture).to(GPU).permute(2, 0, 1) for picture in pictures]
    images = torch.zeros(512, 3, 16, 16, dtype=torch.uint8, device=GPU)
    tally.clear()
    crop_into(images, decoded, crops)
    return tally.operations, tally.waits.total()


def test_cropping_a_batch_takes_few_operations():
    operations, waits = on_pretend_gpu(crop_operations)
    assert 0 < operations <= 200 and not waits


def graphs_compiled(data, out, **changes):
    graphs, compile_, create_model = [], torch.compile, timm.create_model

    def counting(graph, _):
        graphs.append(graph)
        return graph

    torch.compile = lambda function, mode, **options: compile_(function, backend=counting, **options)
    timm.create_model = lambda name, **args: create_model(name, **args | {"embed_dim": 16, "num_heads": 1})
    maekit.classify(config="vit_base_fast", data=data, out=out, steps=4, batch_size=32, compile=True, **changes)
    return len(graphs)


@pytest.mark.parametrize("skipping", [False, True])
def test_vit_base_fast_has_two_graphs_for_each_size_under_ddp(colours, tmp_path, skipping):
    for count in on_ranks(2, graphs_compiled, colours, tmp_path, skip_dropped_paths=skipping, precision="fp32"):
        assert 4 <= count <= 8


def test_a_drop_rate_in_a_tensor_drops_whole_images_and_keeps_the_mean():
    torch.manual_seed(0)
    drop_path, values = TensorDropPath(0.2, torch.device("cpu")), torch.ones(10_000, 2, 3)
    dropped = drop_path(values)
    assert dropped.flatten(1).unique(dim=0).tolist() == [[0] * 6, [1.25] * 6]
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    assert drop_path.eval()(values) is values and not drop_path.state_dict()
