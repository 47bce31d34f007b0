"""The run folder: who may write to it, and its record of metrics."""

import errno
import fcntl
import html
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maekit.common.console import say
from maekit.common.errors import MaekitError, require, require_known_version
from maekit.common.files import remove_partials, write_json, write_text
from maekit.common.outputs import RUN_FILES, RUN_RECORD, is_run_folder
from maekit.models.folder import WEIGHTS

FORMAT_VERSION = 2  # from 2 on, images are held out by their content
_VERSION_KEY, _PLAN_KEY = "format_version", "plan"


@dataclass(frozen=True)
class RunFolder:
    """Where a training stage leaves its results."""

    path: Path
    has_stages: bool = False  # whether the runs inside it are parts of its own

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str | None:
        """A notebook shows the report."""
        if not self.report.exists():
            return None
        page = html.escape(self.report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40rem; border: 0"></iframe>'

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def folds(self) -> Path:
        """The runs of cross-validation, and their scores."""
        return self.checkpoints / "folds"

    @property
    def _metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def metrics(self) -> list[dict[str, Any]]:
        """Lines that are cut or damaged are left out."""
        records = []
        for line in self._metrics.read_bytes().splitlines() if self._metrics.exists() else []:
            with suppress(ValueError, AttributeError):
                if all(isinstance(json.loads(line).get(name), int | float) for name in ("step", "seconds")):
                    records.append(json.loads(line))
        return records

    def stored_identity(self) -> dict[str, Any] | None:
        """That of the run in this folder, if it has a model or a checkpoint."""
        results = ("model", "checkpoints/step-*", f"*/{RUN_RECORD}" if self.has_stages else "model")
        if not is_run_folder(self.path) or not any(any(self.path.glob(pattern)) for pattern in results):
            return None
        stored = {_VERSION_KEY: 1} | json.loads((self.path / RUN_RECORD).read_bytes())
        require_known_version(str(self.path), stored[_VERSION_KEY], FORMAT_VERSION)
        return stored

    @property
    def format_version(self) -> int:
        return (self.stored_identity() or {}).get(_VERSION_KEY, FORMAT_VERSION)

    def plan(self) -> dict[str, Any]:
        """What was decided by the clock when the run began."""
        return json.loads((self.path / RUN_RECORD).read_bytes()).get(_PLAN_KEY, {})

    def store_plan(self, plan: dict[str, Any]) -> None:
        write_json(self.path / RUN_RECORD, json.loads((self.path / RUN_RECORD).read_bytes()) | {_PLAN_KEY: plan})

    def record(self, metrics: dict[str, Any]) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")

    def forget_after(self, step: int) -> None:
        """Steps past the checkpoint will be run, and recorded, again."""
        kept = (json.dumps(record) + "\n" for record in self.metrics() if record["step"] <= step)
        write_text(self._metrics, "".join(kept))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops this kind of lock when its process dies, and workers do not inherit it."""
        self._refuse_other_contents()
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("w") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise MaekitError(
                    f"Another run is writing to {self.path}. Wait for it, or choose a new --out."
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                say(f"The file system of {self.path} has no locks, so nothing stops a second run from writing there.")
            yield

    def claim(self, identity: dict[str, Any], defaults: dict[str, Any], settings_yaml: str) -> bool:
        """Start or resume the run that `identity` describes. Returns whether it has already finished.

        A run from before a setting existed had its default.
        """
        identity, defaults = json.loads(json.dumps([identity, defaults]))  # tuples become lists
        if stored := self.stored_identity():
            self._refuse_differences(stored, identity, defaults)
            if self.model.exists():
                return True
        else:
            shutil.rmtree(self.folds, ignore_errors=True)
        for folder in (self.path, self.checkpoints):
            remove_partials(folder)
        plan = {_PLAN_KEY: stored[_PLAN_KEY]} if stored and _PLAN_KEY in stored else {}
        write_json(self.path / RUN_RECORD, {_VERSION_KEY: self.format_version} | identity | plan)
        write_text(self.path / "config.yaml", settings_yaml)
        return False

    def _refuse_other_contents(self) -> None:
        require(not self.path.is_file(), f"--out {self.path} is a file. Name a folder.")
        for folder in (self.path.resolve(), *self.path.resolve().parents):
            is_ours = folder.name in RUN_FILES and is_run_folder(folder.parent)
            is_model = folder == self.path.resolve() and (folder / WEIGHTS).exists()
            require(
                not is_ours and not is_model,
                f"--out {self.path} lies in a model or in another run's files. Choose a new one.",
            )
        if not is_run_folder(self.path):
            taken = [name for name in (RUN_RECORD, *RUN_FILES) if (self.path / name).exists()]
            cause = f", or its {RUN_RECORD} is damaged" if RUN_RECORD in taken else ""
            require(
                not taken, f"{self.path} already holds {', '.join(taken)} from elsewhere{cause}. Choose a new --out."
            )

    def _refuse_differences(self, stored: dict[str, Any], now: dict[str, Any], defaults: dict[str, Any]) -> None:
        before = now | defaults | stored  # a checksum that the run did not store cannot be compared
        changed = [name for name in now if before.get(name) != now[name]]
        differences = "; ".join(
            f"{name} was {_shown(before.get(name))}, now {_shown(now[name])}" for name in changed[:4]
        )
        advice = "To start afresh, choose a new --out or delete that one."
        if self.model.exists() and {"epochs", "steps", "minutes"} & set(changed):
            advice += f" To train it further on a new schedule, use --init {self.path} and a new --out."
        elif not self.model.exists() and set(changed) & set(defaults):
            advice += f" To resume it as it was, use --config {self.path / 'config.yaml'}."
        require(not changed, f"{self.path} holds a different run: {differences}. {advice}")


def _shown(value: object) -> object:
    return "unset" if value is None else value
