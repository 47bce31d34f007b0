"""Deep and many-band images keep their values, from the file to the exported model."""

import io
import json
import struct

import imagecodecs
import numpy as np
import onnxruntime
import pydicom
import pytest
import tifffile
import timm
import torch
from PIL import Image
from samples import SWIN, encoded, listing, noisy, read_csv, train, understood, weights, write_files, write_tar
from test_hub import run_usage

import maekit
from maekit import MaekitError
from maekit.common.errors import UnreadableImage
from maekit.data.augment.randaugment import rand_augment
from maekit.data.images.decode import Picture, read_header, read_values
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.loader import OrderedLoader
from maekit.data.loading.pixels import PixelConfig, with_values_of_data
from maekit.data.loading.profile import Profile
from maekit.data.loading.resize import resize
from maekit.data.loading.views import CROP_DRAWS, CropConfig, random_crop
from maekit.data.sources.sources import Sources
from maekit.models.load import load_model
from maekit.runtime.config import DeviceConfig
from maekit.runtime.devices import Runtime
from maekit.training.teacher import Teacher

RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))
PLANES = np.stack([RAMP, RAMP[:, ::-1], RAMP * np.linspace(0, 1, 48)[:, None]])
DEEP = (PLANES * 65535).astype("uint16")
MANY = (np.arange(1, 14)[:, None, None] * RAMP * 700).astype("uint16")
BANDS_LAST = {"photometric": "minisblack", "planarconfig": "contig"}


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **{"metadata": None} | options)
    return buffer.getvalue()


def npy(values):
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


def dicom(values, kind="MONOCHROME2", **fields):
    stored, buffer = pydicom.Dataset(), io.BytesIO()
    stored.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    stored.set_pixel_data(values, kind, 12)
    stored.update(fields)
    stored.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def last(planes):
    return np.moveaxis(planes, 0, -1)


def no_data(marker):
    return {"extratags": [(42113, "s", 0, str(marker))]}


FILES = {
    "big-endian floats": (tiff(RAMP.astype("float32"), byteorder=">", compression="zlib"), RAMP.astype("float32")),
    "big-endian, plain": (tiff(DEEP[0], byteorder=">"), DEEP[0]),
    "signed": (tiff((RAMP * 2000 - 1000).astype("int16"), compression="lzw"), (RAMP * 2000 - 1000).astype("int16")),
    "32 bits": (tiff((RAMP * (2**32 - 1)).astype("uint32")), (RAMP * (2**32 - 1)).astype("uint32")),
    "doubles": (tiff(RAMP, bigtiff=True), RAMP),
    "white is zero": (tiff(DEEP[0], photometric="miniswhite"), 65535 - DEEP[0]),
    "turned": (tiff(np.rot90(DEEP[2]), extratags=[(274, "H", 1, 6)]), DEEP[2]),
    "planar colour": (tiff(DEEP, photometric="rgb", planarconfig="separate"), DEEP),
    "planar bands": (tiff(DEEP, photometric="minisblack", planarconfig="separate", compression="zlib"), DEEP),
    "ImageJ": (tiff(DEEP, imagej=True, metadata={"axes": "CYX", "mode": "composite"}), DEEP),
    "OME": (tiff(MANY, ome=True, metadata={"axes": "CYX"}), MANY),
    "float colour": (tiff(last(PLANES).astype("float32"), photometric="rgb"), PLANES.astype("float32")),
    "four bands of 8 bits": (tiff(last(MANY[:4] // 16).astype("uint8"), **BANDS_LAST), MANY[:4] // 16),
    "13 bands": (tiff(last(MANY), **BANDS_LAST), MANY),
    "13 bands in tiles": (tiff(last(MANY), tile=(16, 16), **BANDS_LAST), MANY),
    "13 bands, as tifffile writes them unasked": (tiff(last(MANY), metadata={}), MANY),
    "deep colour with alpha": (tiff(last(np.stack([*DEEP, DEEP[0]])), photometric="rgb"), DEEP),
    "deep grey PNG": (encoded(Image.fromarray(DEEP[0]), "PNG"), DEEP[0]),
    "deep colour PNG": (imagecodecs.png_encode(last(DEEP).copy()), DEEP),
    "array": (npy(DEEP[0]), DEEP[0]),
    "array, bands first": (npy(MANY), MANY),
    "array, bands last, Fortran": (npy(np.asfortranarray(last(MANY))), MANY),
    "CT": (dicom(DEEP[0] // 16, RescaleSlope=2, RescaleIntercept=-1024), DEEP[0] // 16 * 2.0 - 1024),
    "X-ray": (dicom(DEEP[0] // 16, "MONOCHROME1"), 4095 - DEEP[0] // 16),
}


@pytest.mark.parametrize("name", FILES)
def test_the_values_are_those_that_were_written(name, tmp_path):
    data, expected = FILES[name]
    expected = expected.reshape(-1, 48, 64)
    for _ in range(2):  # the second time, a plain TIFF's layout is remembered
        assert np.array_equal(read_values(data)[0], expected)
        assert read_header(data)[1:] == ((48, 64), len(expected))
    folder = write_files(tmp_path / "d", {f"a.{read_header(data).format}": data})
    [(_, kept)] = listing(maekit.shard(data=folder, out=tmp_path / "kept", quality=50)).values()
    [(_, shrunk)] = listing(maekit.shard(data=folder, out=tmp_path / "shrunk", max_side=32)).values()
    halved = expected.reshape(-1, 24, 2, 32, 2).mean(axis=(2, 4))
    assert kept == data and np.allclose(read_values(shrunk)[0], halved, rtol=1e-5, atol=0.51 * (halved.max() > 1))


def test_a_remembered_layout_is_only_used_for_the_same_tags():
    assert read_values(tiff(DEEP[0], **no_data(1)))[1] == 1
    assert read_values(tiff(DEEP[0], **no_data(2)))[1] == 2
    assert np.array_equal(read_values(tiff(DEEP[1]))[0][0], DEEP[1])
    assert read_values(tiff(DEEP[1].view("int16")))[0].dtype == "int16"
    with pytest.raises(UnreadableImage, match="cut short"):
        read_values(tiff(DEEP[1])[:-99])


def huge_array():
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<u2", "fortran_order": False, "shape": (9000, 9000, 13)})
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tiff(MANY, imagej=True, metadata={"axes": "ZYX"}), "13 x 48 x 64.*not one picture"),
        (tiff(MANY, photometric="minisblack"), "not one picture"),
        (npy(np.zeros((40, 40, 40), "uint8")), "not one picture"),
        (npy(np.zeros((2, 9, 9, 3), "uint8")), "not one picture"),
        (dicom(MANY // 4), "13 frames"),
        (npy(np.array([[{}, {}]])), "not pixels"),
        (huge_array(), "bands are past the limit"),
        (
            tiff(last(MANY), **BANDS_LAST).replace(
                struct.pack("<HHII", 256, 4, 1, 64), struct.pack("<HHII", 256, 4, 1, 10**6)
            ),
            "past the limit",
        ),
    ],
    ids=range(8),
)
def test_what_is_not_one_picture_within_the_limits_is_refused_from_its_header(data, message):
    with pytest.raises(UnreadableImage, match=message):
        read_header(data)


def test_arrays_are_images_unless_they_lie_beside_pictures(tmp_path):
    arrays = {f"{name}/{n}.npy": npy(DEEP[0]) for name in "ab" for n in range(2)}
    expected = {"train": {"a": 2, "b": 2}}
    assert (
        understood(write_files(tmp_path / "arrays", arrays))
        == understood(write_tar(tmp_path / "a.tar", arrays))
        == expected
    )
    both = arrays | {path.replace("npy", "png"): encoded(noisy((9, 9, 9), 0), "PNG") for path in arrays}
    assert (
        understood(write_files(tmp_path / "both", both)) == understood(write_tar(tmp_path / "b.tar", both)) == expected
    )


def seen(folder, images, **flags):
    """What a new model would see of each image, from 0 to 255."""
    source = Sources().open(str(write_files(folder, {f"{n:02}.tif": data for n, data in enumerate(images)})))
    preprocessing = with_values_of_data(Preprocessing((48, 64), crop_pct=1), Profile(source), PixelConfig(**flags))
    return OrderedLoader(source, preprocessing, 99).build(range(source.count)).images.numpy()


@pytest.mark.parametrize(
    "values", [(RAMP * 2000 - 1000).astype("int16"), (RAMP * 63 + 30_000).round().astype("uint16"), RAMP * 1e-6]
)
def test_a_narrow_range_fills_the_input(values, tmp_path):
    assert np.allclose(seen(tmp_path, [tiff(values)])[0, 0], RAMP * 255, atol=0.2)


@pytest.mark.parametrize("tagged", [True, False])
def test_no_data_and_hot_pixels_leave_the_range_alone(tagged, tmp_path):
    heights, files = (RAMP * 300 + 100).astype("float32"), []
    for marker in (-9999, -3.4028234663852886e38, np.nan):
        marked = heights.copy()
        marked[:16, :16] = marker
        marked[20::9, 7::11] = np.random.default_rng(0).uniform(5e3, 6e4, marked[20::9, 7::11].shape)
        files.append(tiff(marked, **no_data(marker) if tagged else {}))
    whole, *marked = seen(tmp_path, [tiff(heights), *files])[:, 0]
    assert whole.min() < 1 and whole.max() > 200 and len(np.unique(whole.round())) == 64
    for image in marked:
        assert np.allclose(image[16:20], whole[16:20], atol=1e-3) and image[:16, :16].max() < 1e-3


def test_one_range_serves_the_whole_data_set_unless_a_flag_gives_it(tmp_path):
    files = [tiff((RAMP * top).astype("float32")) for top in (60, 240)]
    assert seen(tmp_path, files).max(axis=(1, 2, 3)) == pytest.approx([255 / 4, 255], abs=0.1)
    assert seen(tmp_path, files, range=(0, 480)).max(axis=(1, 2, 3)) == pytest.approx([255 / 8, 255 / 2], abs=0.1)


def test_faint_detail_survives_beside_bright_objects(tmp_path):
    scene = (100 + RAMP * 63).round()
    scene[:9] = 40_000 + RAMP[:9] * 20_000
    assert len(np.unique(seen(tmp_path, [tiff(scene.astype("uint16"))])[0, 0, 20].round(4))) == 64


@pytest.mark.parametrize("side", [40, 200])
def test_floats_are_resized_as_pillow_does(side):
    band = np.random.default_rng(0).uniform(99, 155, (side, side + 9)).astype("float32")
    expected = Image.fromarray(band).resize((24, 56), Image.Resampling.BICUBIC)
    assert np.allclose(resize(band[..., None], (56, 24), "bicubic")[..., 0], expected, atol=0.01)


def stripes(folder, count=60):
    """Twelve bits in sixteen, and faint: the stripes are 60 high on a background of 300."""
    y, x = np.mgrid[:32, :32]
    noise, files = np.random.default_rng(0), {}
    for n in range(count):
        name, axis = [("rows", y), ("columns", x)][n % 2]
        scene = 300 + 60 * (axis // 4 % 2) + noise.normal(0, 8, (32, 32))
        files[f"{'train' if n < 40 else 'val'}/{name}/{n}.tif"] = tiff(scene.astype("uint16"))
    return write_files(folder, files)


def test_faint_deep_images_are_learned_and_other_scales_are_named(trained, tmp_path, capsys):
    run = train(
        "classify", data := stripes(tmp_path / "d"), tmp_path / "run", init=trained("mae"), steps=60, batch_size=16
    )
    said = capsys.readouterr().err
    assert "pixels     1 channel(s); values 2" in said and "first layer adapted from 3 channel(s) to 1" in said
    assert maekit.evaluate(model=run, data=data).top1 == 100 and "far from" not in capsys.readouterr().err
    scaled = {str(file.relative_to(data)): tiff(tifffile.imread(file) * 16) for file in data.glob("val/*/*")}
    maekit.evaluate(model=run, data=write_files(tmp_path / "scaled", scaled))
    assert "far from the model's values 2" in capsys.readouterr().err
    [(low, high)] = load_model(run).spec.preprocessing.value_range
    assert maekit.evaluate(model=run, data=tmp_path / "scaled", pixels={"range": [16 * low, 16 * high]}).top1 == 100
    more = train("classify", stripes(tmp_path / "fewer", 12), tmp_path / "more", init=run)
    assert load_model(more).spec.preprocessing == load_model(run).spec.preprocessing


@pytest.fixture(scope="module")
def spectral(tmp_path_factory):
    """Thirteen bands, of which only the eleventh shows the class."""
    root, noise, files = tmp_path_factory.mktemp("spectral"), np.random.default_rng(0), {}
    for n in range(60):
        values = noise.normal(300 * np.arange(1, 14), 40, (16, 16, 13))
        values[..., 10] += 150 * (n % 2)
        files[f"{'train' if n < 40 else 'val'}/{'dry' if n % 2 else 'wet'}/{n}.tif"] = tiff(
            values.astype("uint16"), **BANDS_LAST
        )
    return write_files(root, files)


def test_thirteen_bands_go_from_shards_to_onnx_timm_and_the_hub(spectral, hub, tmp_path, monkeypatch):
    shards = maekit.shard(data=spectral, out=tmp_path / "shards")
    encoder = train("mae", shards, tmp_path / "mae", decoder={"kind": "cross", "hog": 0.5})
    augment = {"operations": 2, "erase": 0.25, "mixup": 0.2}
    run = train("classify", shards, tmp_path / "run", init=encoder, steps=60, batch_size=16, augment=augment)
    assert maekit.evaluate(model=run, data=shards).top1 == 100
    assert "pictures show bands 4, 3 and 2" in run.report.read_text()
    assert maekit.reconstruct(model=encoder, data=shards, out=tmp_path / "r.png").exists()
    assert load_model(
        maekit.export(model=encoder, format="transformers", out=tmp_path / "t")
    ).spec.preprocessing.value_range

    file = spectral / "val/dry/41.tif"
    rows = read_csv(maekit.predict(model=run, data=file, out=tmp_path / "p.csv", top_k=2))
    ours = pytest.approx({row["label"]: float(row["score"]) for row in rows}, abs=1e-4)
    session = onnxruntime.InferenceSession(maekit.export(model=run, format="onnx", out=tmp_path / "m.onnx"))
    metadata = session.get_modelmeta().custom_metadata_map
    stated = json.loads(metadata["preprocessing"])
    low, high = np.array(stated["value_range"]).T
    pixels = (((tifffile.imread(file) - low) / (high - low)).clip(0, 1) - stated["mean"]) / stated["std"]
    [logits] = session.run(None, {"pixel_values": pixels.transpose(2, 0, 1)[None].astype("float32")})[0]
    assert dict(zip(json.loads(metadata["labels"]), torch.tensor(logits).softmax(0).tolist(), strict=True)) == ours

    maekit.publish(model=run, repo="me/bands")
    monkeypatch.chdir(write_files(tmp_path, {"image.tif": file.read_bytes()}))
    card = run_usage(hub.repositories["me/bands"]["files"]["README.md"].decode())
    assert dict(zip(("dry", "wet"), card["scores"].tolist(), strict=True)) == ours


@pytest.mark.parametrize(("stage", "init"), [("mae", "mae"), ("simmim", "simmim"), ("classify", "swin")])
def test_three_channel_weights_are_adapted(stage, init, spectral, trained, tmp_path):
    run = train(stage, spectral, tmp_path, init=trained(init), optim={"lr": 0.0})
    before, after = (weights(each.path)["patch_embed.proj.weight"] for each in (trained(init), run))
    torch.testing.assert_close(after, timm.models.adapt_input_conv(13, before))


def test_published_features_take_the_datas_bands_and_a_classifier_refuses_them(spectral, trained, tmp_path, capsys):
    assert maekit.probe(model=trained("mae"), data=spectral, pool="mean").linear_top1 > 90
    assert "is given this data's 13 channel(s); values" in capsys.readouterr().err
    with pytest.raises(MaekitError, match="has 13 band.*the model takes 3"):
        maekit.predict(model=trained("vit"), data=spectral)


def test_a_teacher_gets_its_own_range_or_else_the_students_channels(spectral, trained, tmp_path):
    model = load_model(train("classify", spectral, tmp_path / "teacher", steps=40, batch_size=16))
    own, runtime = model.spec.preprocessing, Runtime(DeviceConfig(precision="fp32"))
    student = Preprocessing((16, 16), (0.0,) * 13, (1.0,) * 13, ((0, 5000),) * 13, crop_pct=1)
    source = Sources().open(str(spectral))
    theirs, ours = (OrderedLoader(source, each, 4).build(range(4)).images / 255 for each in (own, student))
    expected = model.network((theirs - torch.tensor(own.mean).view(-1, 1, 1)) / torch.tensor(own.std).view(-1, 1, 1))
    torch.testing.assert_close(Teacher(model, model.spec.classes, student, runtime)(ours), expected, atol=1e-3, rtol=0)
    run = train("distill", spectral, tmp_path / "student", teacher=tmp_path / "teacher", **SWIN)
    assert load_model(run).spec.preprocessing.value_range == own.value_range
    assert train("distill", None, tmp_path / "other", unlabeled=spectral, teacher=trained("vit")).model.exists()


def test_colour_operations_leave_the_bands_ratios_alone():
    images = torch.linspace(10, 100, 13).view(1, 13, 1, 1).repeat(400, 1, 8, 8)
    rand_augment(images, torch.arange(400), 2, 9, images[:1, :, :1, :1].clone())
    ratios = images[:, :, 4, 4] / images[:, :1, 4, 4]
    assert torch.allclose(ratios, torch.linspace(1, 10, 13), rtol=0.02) and images[:, 0, 4, 4].std() > 1


def test_grey_images_may_train_a_model_of_one_channel(colours, tmp_path):
    run = train("classify", colours, tmp_path, pixels={"channels": 1}, steps=40)
    assert weights(tmp_path)["patch_embed.proj.weight"].shape[1] == 1
    assert maekit.evaluate(model=run, data=colours).top1 > 90


def test_by_default_all_of_a_wide_image_is_seen(tmp_path, capsys):
    noise, files = np.random.default_rng(0), {}
    for n in range(60):
        pixels = noise.integers(100, 140, (32, 160, 3)).astype("uint8")
        pixels[:, : 24 * (n % 2)] = (220, 30, 30)
        files[f"{'train' if n < 40 else 'val'}/{'faulty' if n % 2 else 'sound'}/{n}.png"] = encoded(
            Image.fromarray(pixels), "PNG"
        )
    run = train("classify", data := write_files(tmp_path / "d", files), tmp_path / "run", steps=40)
    assert maekit.evaluate(model=run, data=data).top1 == 100 and "the whole image" in capsys.readouterr().err
    cropping = train("classify", data, tmp_path / "cropping", pixels={"fit": "crop"})
    maekit.evaluate(model=cropping, data=data)
    assert "centre crop hides over half" in capsys.readouterr().err


@pytest.mark.parametrize(("flip", "count"), [(True, 8), (False, 4)])
def test_images_without_an_up_get_every_turn_and_flip(flip, count):
    pixels = np.arange(48, dtype="uint8").reshape(4, 4, 3)
    picture, config = Picture(encoded(Image.fromarray(pixels), "PNG")), CropConfig(1, 1, flip, turn=True)
    crops = [random_crop(picture, (4, 4), config, [(n + 0.5) / 8] * CROP_DRAWS) for n in range(8)]
    expected = [np.rot90(side, n) for side in (pixels, pixels[::-1])[: 1 + flip] for n in range(4)]
    assert {crop.view(picture, (4, 4)).numpy().tobytes() for crop in crops} == {view.tobytes() for view in expected}
    assert len(expected) == count and all(crop.view(picture, (2, 6)).shape == (2, 6, 3) for crop in crops)
