"""The checkpoint file, which the trainer writes and which can also be opened as a model."""

import argparse
import zlib
from collections.abc import Collection
from pathlib import Path, PosixPath
from typing import Any

import torch
import xxhash
from torch.utils.serialization import config as serialization_config

from maekit.common.errors import DamagedFile, require_known_version
from maekit.models.spec import FORMAT_VERSION

VERSION_KEY = "maekit_checkpoint_version"
_CHECKSUM_KEY = "checksum"


def write_checkpoint(state: dict[str, Any], file: Path) -> None:
    """`state` holds its format version under `VERSION_KEY`."""
    # torch never checks its own checksums, so computing them beside ours is wasted.
    with serialization_config.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
        torch.save({**state, _CHECKSUM_KEY: _checksum(state)}, file)


def read_tensors(file: Path) -> dict[str, Any]:
    """A verified checkpoint, or another tool's weights. Tensors and plain values only: nothing in the file is run."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace, PosixPath]):  # the official scripts save their flags
            stored = dict(torch.load(file, map_location="cpu", weights_only=True))
    except (PermissionError, FileNotFoundError, MemoryError):
        raise
    except Exception:  # damage shows in many ways
        raise DamagedFile(f"{file} is damaged, or holds more than tensors. maekit never runs pickled code.") from None
    require_known_version(str(file), stored.get(VERSION_KEY, 0), FORMAT_VERSION)
    if {VERSION_KEY, _CHECKSUM_KEY} & stored.keys() and stored.pop(_CHECKSUM_KEY, None) != _checksum(stored):
        raise DamagedFile(f"The checkpoint {file} is damaged. Use an earlier one.")
    return stored


def is_whole(file: Path) -> bool:
    try:
        return VERSION_KEY in read_tensors(file)
    except DamagedFile:
        return False


def weights_checksum(network: torch.nn.Module, without: Collection[str] = ()) -> str:
    crc = 0
    for name, tensor in network.state_dict().items():
        if name not in without:
            crc = zlib.crc32(tensor_bytes(tensor), crc)
    return f"{crc:08x}"


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _checksum(value: Any, total: Any = None) -> str:
    total = total or xxhash.xxh3_64()
    if isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            _checksum(part, total)
    else:
        total.update(tensor_bytes(value) if isinstance(value, torch.Tensor) else repr(value).encode())
    return total.hexdigest()
