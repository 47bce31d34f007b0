"""Checkpoints: copied in a moment, written in the background, and verified before use."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_map_with_path

from maekit.common.console import say
from maekit.common.errors import MaekitError, require
from maekit.common.files import atomic
from maekit.models.checkpoint import is_whole, write_checkpoint


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._copies: dict[str, Tensor] = {}  # kept between saves, as new memory costs more than the copy

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.pt"))

    def newest_whole(self) -> Path | None:
        files = self.files()
        whole = next((file for file in reversed(files) if is_whole(file)), None)
        require(
            whole or not files, f"Every checkpoint in {self.folder} is damaged. Restore one, or choose a new --out."
        )
        for file in files:
            if whole and file > whole:
                say(f"The checkpoint {file} is damaged. Falling back to {whole.name}.")
                file.replace(file.with_suffix(".damaged"))
        return whole

    def save(self, step: int, state: dict[str, Any]) -> None:
        self.wait()
        snapshot = tree_map_with_path(self._copy, state)
        self._writing = self._writer.submit(self._write, self.folder / f"step-{step:09}.pt", snapshot)

    def wait(self) -> None:
        """Raises what went wrong in the background."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def check(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _copy(self, path: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if (name := keystr(path)) not in self._copies:
            self._copies[name] = torch.empty_like(value, device="cpu")
        return self._copies[name].copy_(value)

    def _write(self, file: Path, snapshot: dict[str, Any]) -> None:
        try:
            with atomic(file) as scratch:
                write_checkpoint(snapshot, scratch)
        except (OSError, RuntimeError):  # torch reports a failed write as a RuntimeError
            raise MaekitError(
                f"Could not write {file}: is the disk full? Earlier checkpoints are intact, so free some space and "
                "run the same command again."
            ) from None
        for old in self.files()[: -self.keep]:
            old.unlink(missing_ok=True)
