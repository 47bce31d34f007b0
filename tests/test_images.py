import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import simplejpeg
import timm.data
import torch
from PIL import Image
from samples import colour_folders, encoded, jpeg, listing, noisy, read_csv, train, write_files

import maekit
from maekit import MaekitError
from maekit.common.errors import UnreadableImage
from maekit.data.images.centre import centre_view
from maekit.data.images.decode import Picture
from maekit.data.images.geometry import Box
from maekit.data.images.jpeg import cut, read_layout
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.resize import resize
from maekit.data.loading.views import CROP_DRAWS, Crop, CropConfig, random_crop

RED = Image.new("RGB", (64, 48), (220, 40, 40))
GREY = Image.new("RGB", (64, 48), (90, 90, 90))
RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))
GREY_RAMP = Image.fromarray((RAMP * 255).round().astype(np.uint8)).convert("RGB")
CORNER = Image.new("RGB", (64, 48), (40, 40, 220))
CORNER.paste((220, 40, 40), (0, 0, 32, 16))


def heic(image):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, quality=95)
    return buffer.getvalue()


def turned(orientation, kind):
    """Stored so that a viewer shows `CORNER`."""
    undo = {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        4: "FLIP_TOP_BOTTOM",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
    }
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = CORNER if orientation == 1 else CORNER.transpose(Image.Transpose[undo.get(orientation, "ROTATE_270")])
    return encoded(stored, kind, exif=exif, **({"quality": 95} if kind == "JPEG" else {}))


ORDINARY = {
    "cmyk.jpg": (encoded(RED.convert("CMYK")), RED),
    "grey.jpg": (encoded(GREY.convert("L")), GREY),
    "palette.png": (encoded(RED.quantize(), "PNG"), RED),
    "one_bit.png": (encoded(Image.new("1", (64, 48), 1), "PNG"), Image.new("RGB", (64, 48), "white")),
    "rgba.png": (encoded(Image.new("RGBA", (64, 48), (0, 0, 0, 165)), "PNG"), GREY),
    "progressive.jpg": (encoded(RED, progressive=True), RED),
    "stray_bytes.jpg": (encoded(RED).replace(b"\xff\xda", b"\0\0\0\xff\xda", 1), RED),
    "padded_before_exif.jpg": (turned(6, "JPEG").replace(b"\xff\xe1", b"\xff\xff\xff\xe1", 1), CORNER),
    "markers_in_comment.jpg": (encoded(RED, comment=b"\xff\xc0\0\x11\x08\0\1\0\1\3\xff\xda"), RED),
    "stray_bytes_turned.jpg": (turned(6, "JPEG").replace(b"\xff\xda", b"\0\0\0\xff\xda", 1), CORNER),
    "stray_bytes_xmp.jpg": (encoded(RED, xmp=b'tiff:Orientation="6"').replace(b"\xff\xda", b"\0\0\0\xff\xda", 1), RED),
    "png_named.jpg": (encoded(RED, "PNG"), RED),
    "a.webp": (encoded(RED, "WEBP"), RED),
    "animated.gif": (encoded(RED, "GIF", save_all=True, append_images=[GREY]), RED),
    "a.bmp": (encoded(RED, "BMP"), RED),
    "a.tiff": (encoded(RED, "TIFF"), RED),
    "a.avif": (encoded(RED, "AVIF"), RED),
    "phone.HEIC": (heic(CORNER), CORNER),
    "ramp16.png": (encoded(Image.fromarray((RAMP * 65535).astype(np.uint16)), "PNG"), GREY_RAMP),
    "ramp16.tif": (encoded(Image.fromarray((RAMP * 65535).astype(np.uint16)), "TIFF"), GREY_RAMP),
    "ramp_float.tif": (encoded(Image.fromarray(RAMP.astype(np.float32)), "TIFF"), GREY_RAMP),
    **{f"turned{n}.{kind}": (turned(n, kind), CORNER) for n in range(1, 9) for kind in ("JPEG", "PNG", "TIFF")},
}


def gap(pixels, image):
    return np.abs(np.asarray(pixels, float) - np.asarray(image, float)).mean()


@pytest.mark.parametrize("name", ORDINARY)
def test_the_picture_is_what_a_viewer_shows(name):
    data, shown = ORDINARY[name]
    picture = Picture(data)
    assert (picture.width, picture.height) == shown.size
    assert gap(picture.pixels(), shown) < 3
    whole = random_crop(picture, (12, 16), CropConfig(1.0, 1.0, False), [0.5] * CROP_DRAWS).view(picture, (12, 16))
    assert gap(whole, shown.resize((16, 12))) < 5


def test_every_kind_goes_through_packing_training_and_prediction(tmp_path, trained):
    images = write_files(tmp_path / "images", {name: data for name, (data, _) in ORDINARY.items()})
    shown = write_files(
        tmp_path / "shown", {f"{name}.png": encoded(image, "PNG") for name, (_, image) in ORDINARY.items()}
    )
    shards, shrunk = (maekit.shard(data=images, out=tmp_path / f"shards{side}", max_side=side) for side in (None, 32))
    assert listing(shards) == listing(images)
    for name, (_, data) in listing(shrunk).items():
        assert gap(Picture(data).pixels(), ORDINARY[name][1].resize((32, 24))) < 8, name
    assert "unreadable" not in train("mae", shards, tmp_path / "run", max_unreadable=0).report.read_text()

    def scores(source):
        rows = read_csv(maekit.predict(model=trained("vit"), data=source, out=tmp_path / "out.csv", top_k=3))
        return {
            (row["path"].removesuffix(".png" * (source == shown)), row["label"]): float(row["score"]) for row in rows
        }

    assert scores(shards) == pytest.approx(scores(shown), abs=0.05)


@pytest.mark.parametrize("spare", [1, 2, 4, 8])
@pytest.mark.parametrize("blocks", [0, 1, 3, 5, 15])
@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {"subsampling": n}) for n in range(3)] + [("RGB", {"progressive": True}), ("L", {"subsampling": 2})],
)
def test_a_part_decoded_alone_is_that_part_of_the_whole(mode, options, blocks, spare):
    generator = np.random.default_rng(blocks)
    image = Image.fromarray(generator.integers(256, size=(317, 235, 3), dtype=np.uint8)).convert(mode)
    data = encoded(image, restart_marker_blocks=blocks, **options)
    whole = Picture(data).pixels(spare)
    assert spare > 1 or gap(whole, Image.open(io.BytesIO(data)).convert("RGB")) < 0.1
    for top, left, height, width in [(0, 0, 8, 8), (312, 232, 5, 3), *8 * generator.integers(1, 15, size=(12, 4))]:
        expected = whole[top // spare : -(-(top + height) // spare), left // spare : -(-(left + width) // spare)]
        assert np.array_equal(Picture(data).part(Box(top, left, top + height, left + width), spare), expected)
    with pytest.raises(UnreadableImage, match="cut short"):
        Picture(data[: len(data) // 3]).part(Box(0, 0, 200, 200), spare)


@pytest.mark.parametrize("spare", [1, 2, 8])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}])
def test_the_rows_below_a_part_are_not_decoded(options, spare, monkeypatch):
    data = encoded(noisy((150, 110, 70), 0, (203, 317)), **options)
    whole, decoded, decode = Picture(data).pixels(spare), [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *args, **kw: decoded.append(decode(*args, **kw)) or decoded[-1]
    )
    for rows in (8, 97, 200):
        assert np.array_equal(Picture(data).part(Box(0, 0, rows, 203), spare), whole[: -(-rows // spare)])
        assert len(decoded[-1]) < 317 // spare


def test_shrunk_images_are_stored_in_tiles_and_a_lost_marker_only_costs_time(tmp_path):
    images = write_files(tmp_path / "images", {"a.png": encoded(noisy((150, 110, 70), 0, (640, 480)), "PNG")})
    [(_, data)] = listing(maekit.shard(data=images, out=tmp_path / "shards", max_side=320)).values()
    box = Box(70, 100, 130, 200)
    tiles, held = cut(data, read_layout(data), box)
    assert (held, Image.open(io.BytesIO(tiles)).size) == ((64, 96, 144, 224), (128, 80))
    last = data.rindex(b"\xff\xd0")
    assert np.array_equal(Picture(data[:last] + data[last + 2 :]).part(box), Picture(data).part(box))


def test_a_crop_from_the_end_of_a_long_strip_is_not_empty():
    strip = Image.new("RGB", (33, 5000), "blue")
    strip.paste("red", (0, 4900, 33, 5000))
    assert gap(Crop(Box(4960, 0, 4993, 33), False).view(Picture(encoded(strip)), (16, 16)), (255, 0, 0)) < 3


def test_a_jpeg_cut_or_damaged_in_its_headers_is_read_at_its_stated_size_or_refused():
    data, refused = jpeg(), 0
    headers = range(data.index(b"\xff\xda") + 14)
    for damaged in [data[:n] for n in headers] + [data[:n] + b"\1" + data[n + 1 :] for n in headers]:
        try:
            picture = Picture(damaged)
            assert picture.pixels().shape == (picture.height, picture.width, 3)
        except UnreadableImage:
            refused += 1
    assert len(headers) < refused < 2 * len(headers)


def test_a_large_photo_is_decoded_small_and_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(CORNER.resize((2048, 1536)).transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert gap(Picture(data).pixels(spare=9), CORNER.resize((256, 192))) < 2


@pytest.mark.parametrize(
    ("shape", "size", "squash"),
    [
        ((301, 200), (64, 64), False),
        ((97, 230), (64, 64), False),
        ((200, 150), (32, 80), False),
        ((301, 200), (64, 64), True),
    ],
)
def test_the_centre_view_is_timms(shape, size, squash):
    image = noisy((128, 128, 128), 0, shape)
    crop_mode = "squash" if squash else "center"
    theirs = timm.data.create_transform((3, *size), interpolation="bicubic", crop_mode=crop_mode, normalize=False)(
        image
    )
    ours = centre_view(Picture(encoded(image, "PNG")), Preprocessing(size, squash=squash), resize)
    torch.testing.assert_close(ours.permute(2, 0, 1).float(), torch.as_tensor(theirs).float(), atol=2, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 2)])
def test_slivers_give_views_of_the_right_size(shape):
    picture = Picture(encoded(Image.new("RGB", shape, "red")))
    assert centre_view(picture, Preprocessing((16, 16)), resize).shape == (16, 16, 3)
    assert random_crop(picture, (16, 16), CropConfig(), [0.99] * CROP_DRAWS).view(picture, (16, 16)).shape == (
        16,
        16,
        3,
    )


def png_that_claims(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return encoded(RED, "PNG")[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded(RED, "PNG")[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [16_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(UnreadableImage, match="250 megapixels"):
        Picture(png_that_claims(side))
    with pytest.raises(UnreadableImage, match="250 megapixels"):
        Picture(encoded(RED).replace(struct.pack(">HH", 48, 64), struct.pack(">HH", 16_000, 16_000), 1))


BAD = {
    "red/empty.jpg": b"",
    "red/cut.jpg": jpeg()[:-90],
    "red/text.jpg": b"<html>",
    "red/huge.png": png_that_claims(10**5),
}


def test_bad_files_are_named_and_counted_by_every_stage(tmp_path, trained, capsys):
    images = write_files(colour_folders(tmp_path / "images"), BAD)
    with (images / "red/long.jpg").open("wb") as file:
        file.truncate(2**29 + 1)
    bad = {*BAD, "red/long.jpg"}
    run = train("mae", images, tmp_path / "run", steps=7, workers=1)
    said = capsys.readouterr().err
    assert all(name in said and name in run.report.read_text() for name in bad)
    assert "5 of 53 images could not be read" in said

    metrics = maekit.evaluate(model=trained("vit"), data=images)
    assert (metrics.count, set(metrics.unreadable)) == (48, bad)
    assert len(read_csv(maekit.predict(model=trained("vit"), data=images, out=tmp_path / "out.csv"))) == 48
    assert len(listing(maekit.shard(data=images, out=tmp_path / "shards"))) == 49  # a cut JPEG has a sound header
    with pytest.raises(MaekitError, match="cannot be read.*--max_unreadable"):
        train("mae", images, tmp_path / "strict", steps=7, max_unreadable=0.05)


def test_a_source_of_nothing_but_bad_files_is_an_error(tmp_path, trained):
    images = write_files(tmp_path / "images", BAD)
    with pytest.raises(MaekitError, match="cannot be read"):
        train("mae", images, tmp_path / "run")
    with pytest.raises(MaekitError, match="No image can be read"):
        maekit.predict(model=trained("vit"), data=images, out=tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()
