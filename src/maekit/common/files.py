"""Writing files so that a crash leaves the old version or the new one, never a part."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maekit.common.errors import MaekitError

PARTIAL = ".partial"


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which takes the place of `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_name(path)
    try:
        yield scratch
        if durable:
            for written in [*scratch.rglob("*"), scratch]:
                _flush(written)
        if scratch.is_dir() and path.is_dir():  # a rename cannot replace a folder that has files
            old = path.rename(_scratch_name(path))
            scratch.rename(path)
            _remove(old)
        else:
            scratch.replace(path)
        if durable:
            _flush(path.parent)
    finally:
        _remove(scratch)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise MaekitError(f"{path} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8' in a spreadsheet).") from None


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def remove_partials(folder: Path) -> None:
    """Clear away what killed writers left. Only for the holder of a folder's lock."""
    for path in folder.glob(f".*{PARTIAL}"):
        _remove(path)


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maekit"
    folder = Path(os.environ.get("MAEKIT_CACHE") or default) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*parts: Any) -> str:
    """A short stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
