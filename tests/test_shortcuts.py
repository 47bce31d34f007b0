"""The work that the quick recipes leave out or change, against plain ways of doing it."""

import copy
import itertools
import math

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image
from samples import VIT, encoded, noisy, train, write_files

import maekit
from maekit import MaekitError
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.loader import TrainLoader
from maekit.data.loading.sampler import Sampler
from maekit.data.loading.views import CropConfig
from maekit.data.sources.sources import Sources
from maekit.models.load import load_model
from maekit.models.spec import ModelSpec, build
from maekit.objectives.drop_path import skip_dropped_paths
from maekit.objectives.hog import hog_features, hog_width

CPU = torch.device("cpu")


def plain_hog(image, rows, columns):
    """The features of one window of a (3, H, W) image, pixel by pixel."""
    padded, histogram = np.pad(image, ((0, 0), (1, 1), (1, 1)), "edge"), np.zeros((3, 8))
    for colour, y, x in itertools.product(range(3), rows, columns):
        across = padded[colour, y + 1, x + 2] - padded[colour, y + 1, x]
        down = padded[colour, y + 2, x + 1] - padded[colour, y, x + 1]
        gaps = (math.degrees(math.atan2(down, across)) - 22.5 * np.arange(8) + 90) % 180 - 90
        histogram[colour] += math.hypot(across, down) * np.maximum(0, 1 - abs(gaps) / 22.5)
    return 2 * (histogram.ravel() / np.linalg.norm(histogram) * 24**0.5 - 0.8)


@pytest.mark.parametrize(
    ("patch", "index", "cell", "window", "centre"),
    [
        (4, 13, 0, (range(12), range(12)), np.s_[4:8, 4:8]),
        (4, 11, 0, (range(8), range(40, 48)), np.s_[:4, 44:]),
        (8, 7, 0, (range(8, 16), range(8, 16)), np.s_[8:16, 8:16]),
        (16, 5, 2, (range(24, 32), range(32, 40)), np.s_[24:32, 32:40]),
    ],
)
def test_hog_equals_a_count_made_pixel_by_pixel(patch, index, cell, window, centre):
    images = torch.randn(2, 3, 32, 48, generator=torch.Generator().manual_seed(0))
    features = hog_features(images, (patch, patch))
    assert features.shape == (2, 32 * 48 // patch**2, hog_width((patch, patch)))
    expected = [*plain_hog(images[1].numpy(), *window), *images[1].permute(1, 2, 0)[centre].mean((0, 1)).tolist()]
    assert features[1, index].view(-1, 27)[cell].tolist() == pytest.approx(expected, abs=1e-4)


def test_a_model_trained_on_hog_rebuilds_pixels_exports_and_continues(colours, tmp_path):
    run = train("mae", colours, tmp_path / "run", decoder={"kind": "cross", "hog": 0.75}, augment={"repeats": 2})
    last = run.metrics()[-1]
    assert last["loss"] == pytest.approx(0.25 * last["pixel_loss"] + 0.75 * last["hog_loss"], rel=1e-4)
    assert maekit.reconstruct(model=run, data=colours, out=tmp_path / "rebuilt.png").exists()
    assert maekit.export(model=run, format="transformers", out=tmp_path / "exported").exists()
    more = train("mae", colours, tmp_path / "more", init=run)
    assert load_model(str(more.path)).spec.pretraining["decoder"]["hog"] == 0.75


@pytest.mark.parametrize("silenced", ["attn.proj", "mlp.fc2"])
def test_skipped_paths_leave_some_images_alone_and_scale_up_the_rest(silenced):
    torch.manual_seed(0)
    network = build(ModelSpec(VIT["backbone"], Preprocessing((16, 16)), VIT["backbone_args"]), drop_path_rate=0.25)
    block, tokens = network.blocks[-1], torch.randn(8, 5, 32, requires_grad=True)
    torch.nn.init.zeros_(block.get_submodule(silenced).weight)
    whole = copy.deepcopy(block).eval()
    skip_dropped_paths(network)
    choices = set()
    for _ in range(5):
        result = block(tokens)
        kept = (result != tokens).any(dim=(1, 2))
        expected = tokens + (whole(tokens) - tokens) * kept.view(-1, 1, 1) / 0.75
        assert kept.sum() == 6
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), tokens) for each in (result, expected)))
        choices.add(tuple(kept.tolist()))
    assert len(choices) > 1
    torch.testing.assert_close(block.eval()(tokens), whole(tokens))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    smooth = [noisy((120, 130, 110), seed, (12, 10)).resize((120, 100), Image.Resampling.BICUBIC) for seed in range(6)]
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {f"{number}.jpg": encoded(image, quality=95) for number, image in enumerate(smooth[:3])}
    files |= {"grey.jpg": encoded(smooth[3].convert("L")), "turned.jpg": encoded(smooth[4], exif=turned)}
    return write_files(tmp_path_factory.mktemp("photos"), files | {"other.png": encoded(smooth[5], "PNG")})


def batches_of(folder, size, parts, repeats=1, workers=0, **options):
    sampler = Sampler(Sources().open(str(folder)), 6 * repeats, 0, repeats=repeats)
    return list(
        TrainLoader([sampler], Preprocessing(size), CropConfig(), 0, 0, **options).load(range(1), parts, workers)
    )


@pytest.mark.parametrize(("kind", "rows"), [("self", 12), ("self", 8), ("cross", 8)])
def test_a_local_start_aims_each_head_at_another_neighbour(kind, rows, colours, tmp_path):
    shape = {
        "image_size": [4 * rows, 48],
        "patch_size": 4,
        "backbone_args": {"embed_dim": 128, "depth": 2, "num_heads": 4},
    }
    frozen = {"local_start": True, "steps": 1, "optim": {"lr": 0}, "decoder": {"kind": kind}}
    run = train("mae", colours, tmp_path / "run", **shape, **frozen)
    vit = load_model(run).network
    for block in vit.blocks:
        q, k, _ = block.attn.qkv(block.norm1(vit.pos_embed[0, 1:])).view(-1, 3, 4, 32).permute(1, 2, 0, 3)
        looks_at = (q @ k.mT).argmax(dim=2).view(4, rows, 12)[:, 1:-1, 1:-1]
        offsets = (looks_at - torch.arange(rows * 12).view(rows, 12)[1:-1, 1:-1]).flatten(1)
        assert offsets.median(dim=1).values.tolist() == [13, 11, -13, -11]  # the four diagonals
    maekit.export(model=run, format="transformers", out=tmp_path / "exported")  # which compares the outputs
    again = train("mae", colours, tmp_path / "again", init=run, image_size=shape["image_size"], **frozen)
    torch.testing.assert_close(load_model(again).network.state_dict(), vit.state_dict())


@pytest.mark.parametrize("size", [(24, 24), (64, 64)])
def test_views_that_share_a_decode_equal_those_made_alone(photos, size, monkeypatch):
    alone = batches_of(photos, size, [slice(row, row + 1) for row in range(18)], repeats=3)
    calls, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *args, **kwargs: calls.append(1) or decode(*args, **kwargs))
    (together,) = batches_of(photos, size, [slice(0, 18)], repeats=3)
    assert torch.equal(together.images, torch.cat([batch.images for batch in alone]))
    assert len(together.images.flatten(1).unique(dim=0)) == 18
    assert len(calls) == 5 if size == (64, 64) else len(calls) <= 10  # one for each scale that a JPEG is wanted at


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_decoding_on_the_device_gives_the_workers_views(photos, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    usual, left = (batches_of(photos, (64, 80), [slice(0, 12)], 2, 1, decode_on_device=on)[0] for on in (False, True))
    assert [len(views) for views in left.undecoded.crops] == [2] * 4
    gaps = (left.to(torch.device(device)).images.cpu().float() - usual.images).abs()
    assert gaps.max() <= (1 if device == "cpu" else 8)


def test_a_jpeg_that_the_device_refuses_is_explained(photos):
    (batch,) = batches_of(photos, (64, 64), [slice(0, 6)], decode_on_device=True)
    batch.undecoded.data[:20] = 0
    with pytest.raises(MaekitError, match=r"\.jpg.*without --gpu.nvjpeg"):
        batch.to(CPU)


@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        ("mae", {}),
        ("mae", {"decoder": {"kind": "cross", "hog": 0.5}, "predict_ratio": 0.25, "early_sizes": [12]}),
        ("simmim", {}),
        ("classify", {"drop_path": 0.2, "skip_dropped_paths": True, "pool": "token"}),
    ],
)
def test_each_block_compiles_as_one_graph_for_each_size(stage, changes, colours, tmp_path, monkeypatch):
    graphs, compile_module = [], torch.nn.Module.compile

    def counted(graph, inputs):
        graphs.append(graph)
        return graph

    def strictly(module, **options):
        compile_module(module, **options | {"backend": counted, "fullgraph": True})

    monkeypatch.setattr(torch.nn.Module, "compile", strictly)
    counts = []
    for steps in (2, 6):
        torch.compiler.reset()
        graphs.clear()
        train(stage, colours, tmp_path / str(steps), compile=True, steps=steps, **changes)
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[1]
