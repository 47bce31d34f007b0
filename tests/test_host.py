"""maekit as a guest in someone else's process."""

import ctypes
import platform
import warnings
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from processes import command, on_ranks, succeed
from samples import encoded, train

import maekit
from maekit.data.images.decode import Picture


def process_settings():
    return {
        "pixels": Image.MAX_IMAGE_PIXELS,
        "filters": list(warnings.filters),
        "threads": torch.get_num_threads(),
        "random": torch.get_rng_state().tolist(),
        "cudnn": torch.backends.cudnn.benchmark,
        "graphs": torch._dynamo.config.recompile_limit,
    }


def test_calls_leave_the_process_as_it_was(colours, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)
    before = process_settings()
    run = train("classify", colours, tmp_path / "run", threads=3, compile=True)
    maekit.evaluate(model=run, data=colours, threads=3)
    with pytest.raises(maekit.MaekitError):
        maekit.predict(model=run, data=tmp_path / "nothing", threads=3)
    assert process_settings() == before


class MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped_bytes", ctypes.c_size_t), ("after", ctypes.c_size_t * 5)]


def large_blocks_are_mapped():
    """If so, they go back to the system when they are freed."""
    info = ctypes.CDLL(None).mallinfo2
    info.restype = MallocInfo
    before = info().mapped_bytes
    block = torch.empty(2**32, dtype=torch.uint8)
    return info().mapped_bytes - before >= len(block)


def mapped_during_and_after(data, out):
    during = []
    with patch("maekit.training.run._save_results", lambda *_: during.append(large_blocks_are_mapped())):
        train("mae", data, out, steps=1)
    return [*during, large_blocks_are_mapped()]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="glibc's allocator")
def test_freed_memory_is_kept_only_during_a_call(colours, tmp_path):
    # In its own process, as earlier tests leave the allocator in any state.
    assert on_ranks(1, mapped_during_and_after, colours, tmp_path) == [[False, True]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_pillows_own_limit_neither_applies_nor_changes(kind, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert Picture(encoded(Image.new("RGB", (40, 40), "red"), kind)).pixels()[0, 0].tolist() == [255, 0, 0]
    assert Image.MAX_IMAGE_PIXELS == 100


def test_importing_and_packing_change_nothing_and_need_no_torch(colours, tmp_path):
    script = f"""
import sys, warnings
from PIL import Image
before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
import maekit
maekit.shard(data={str(colours)!r}, out={str(tmp_path)!r}, max_side=16)
assert before == (Image.MAX_IMAGE_PIXELS, warnings.filters) and "HEIF" not in Image.OPEN
assert "torch" not in sys.modules
"""
    assert "48" in succeed(command("python", "-c", script))


def test_the_host_may_use_accelerate_in_another_precision(colours, tmp_path):
    script = f"""
import accelerate, maekit
for out in "ab":
    maekit.mae(config="digits", data={str(colours)!r}, steps=1, out=out)
    print(accelerate.Accelerator(cpu=True, mixed_precision="bf16").mixed_precision)
"""
    assert succeed(command("python", "-c", script, cwd=tmp_path)).endswith("bf16\n")
