"""Telling maekit's own outputs from other files, so that they never replace an input or pass for data."""

import json
import os
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from maekit.common.errors import require
from maekit.common.files import write_text

RUN_RECORD = "run.json"
RUN_FILES = ("config.yaml", "metrics.jsonl", "model", "checkpoints", "report.html", "reconstructions.png")
CURVES = "curves.png"  # beside a model that is ready to publish
PREDICTION_COLUMNS = ["path", "label", "score"]
EMBEDDING_COLUMNS = ["path", "embedding"]
_MARK = ".maekit"


def output_file(out: str, ending: str, inputs: Iterable[Path] = (), kind: str | None = None) -> Path:
    """Only an earlier output of the same kind may be replaced, and only if the command does not read it."""
    path = Path(out).expanduser()
    require(path.suffix.lower() == ending and not path.is_dir(), f"--out {out} must name a {ending} file.")
    if path.exists():
        is_input = any(file.exists() and path.samefile(file) for file in inputs)
        require(not is_input, f"--out {out} is one of the inputs. Choose another file.")
        described, is_ours = _KINDS[kind or ending]
        require(
            path.stat().st_size == 0 or is_ours(path),
            f"{out} holds something other than {described} from maekit. Choose another --out, or delete it.",
        )
    return path


def empty_folder(out: str) -> Path:
    path = Path(out).expanduser()
    is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    require(is_free, f"{out} is not empty. Choose a new --out.")
    return path


def own_outputs(folder: Path, names: Collection[str]) -> set[str]:
    """Those of a folder's entries that maekit wrote."""
    ours = set()
    if RUN_RECORD in names and is_run_folder(folder):
        ours |= {RUN_RECORD, *RUN_FILES}
    if CURVES in names and "model.safetensors" in names:
        ours.add(CURVES)
    marked = (name[1:].removesuffix(_MARK) for name in names if name.endswith(_MARK))
    return ours | {name for name in marked if name in names and _is_unchanged(folder / name)}


def is_run_folder(folder: Path) -> bool:
    try:
        return {"stage", "the data"} <= json.loads((folder / RUN_RECORD).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def is_predictions(file: Path) -> bool:
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return text.readline(100).strip() == ",".join(PREDICTION_COLUMNS)


def is_embeddings(file: Path) -> bool:
    import pyarrow.parquet  # slow to import

    try:
        return pyarrow.parquet.read_schema(file).names == EMBEDDING_COLUMNS
    except pyarrow.ArrowException:
        return False


def mark_output(file: Path) -> None:
    """A hidden file beside it holds its checksum, as listing a folder cannot afford to look inside every file."""
    write_text(_mark_of(file), str(zlib.crc32(file.read_bytes())))


def _mark_of(file: Path) -> Path:
    return file.with_name(f".{file.name}{_MARK}")


def _is_unchanged(file: Path) -> bool:
    return _mark_of(file).is_file() and _mark_of(file).read_bytes() == b"%d" % zlib.crc32(file.read_bytes())


def _is_our_onnx(file: Path) -> bool:
    """The metadata comes last in the file."""
    with file.open("rb") as data:
        data.seek(-min(2**16, file.stat().st_size), os.SEEK_END)
        tail = data.read()
    return b'"crop_pct"' in tail and b"activation" in tail


_KINDS: dict[str, tuple[str, Callable[[Path], bool]]] = {
    ".csv": ("predictions", is_predictions),
    ".parquet": ("embeddings", is_embeddings),
    ".png": ("a picture", _is_unchanged),
    "suggestions": ("untouched suggestions", _is_unchanged),
    ".onnx": ("a model", _is_our_onnx),
}
