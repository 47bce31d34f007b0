"""The checkpoint file, which the engine writes and which can also be opened as a model."""

import argparse
import pickle
import zipfile
from pathlib import Path, PosixPath
from typing import Any

import torch

from maekit.errors import MaekitError, require_known_version

FORMAT_VERSION = 1
VERSION_KEY = "maekit_checkpoint_version"


def is_whole(file: Path) -> bool:
    """torch writes a zip with checksums, but does not check them."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        return False


def read_tensors(file: Path) -> dict[str, Any]:
    """Tensors and plain values only: nothing in the file is run."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace, PosixPath]):  # the official scripts save their flags
            stored = dict(torch.load(file, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, TypeError, ValueError, IndexError):
        raise MaekitError(f"{file} is damaged, or holds more than tensors. maekit never runs pickled code.") from None
    require_known_version(str(file), stored.get(VERSION_KEY, 0), FORMAT_VERSION)
    return stored
