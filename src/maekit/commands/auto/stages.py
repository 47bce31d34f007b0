"""Running the commands, and sharing the time among them."""

import json
import shlex
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from maekit.commands.auto.config import AutoConfig
from maekit.common.clock import seconds_left
from maekit.common.console import say
from maekit.common.settings import flat_fields
from maekit.data.shards.location import without_secrets
from maekit.runtime.devices import Runtime
from maekit.training.run_folder import RunFolder
from maekit.training.stage import Stage

SHORTEST_STAGE = 0.01  # minutes
_CLOSING_MINUTES = 0.03
_PASSED_ON = ("precision", "workers", "threads")


class Stages:
    """Runs commands as a user would, and keeps what the clock decided, so that a resumed run repeats them exactly."""

    def __init__(self, config: AutoConfig, folder: RunFolder, runtime: Runtime) -> None:
        self.config = config
        self.folder = folder
        self.runtime = runtime
        self.commands: list[str] = []
        self._plan = runtime.on_first(folder.plan)
        self._minutes_before = self._plan.get("minutes spent", 0.0)  # by the stages that finished before a restart

    def decided(self, name: str, decide: Callable[[], Any]) -> Any:
        if name not in self._plan:
            self._keep(name, self.runtime.gather(decide())[0])
        return self._plan[name]

    def rest(self) -> float:
        """The minutes for the last stage."""
        return self.decided(
            "last stage", lambda: round(max(SHORTEST_STAGE, self._minutes_left() - _CLOSING_MINUTES), 2)
        )

    def share(self, share: float) -> float:
        """The minutes for a stage that gets that share of the whole."""
        return round(max(SHORTEST_STAGE, share * self.config.minutes), 2)

    def run_on_labels(self, stage: Stage[...], name: str, **flags: Any) -> RunFolder:
        return self.run(stage, name, data=self.config.data, val=self.config.val, **flags)

    def run(self, stage: Stage[...], name: str, **flags: Any) -> RunFolder:
        config = self.config
        shared = [
            (name, spec) for name, spec in flat_fields(config) if name in _PASSED_ON or name.startswith("source.")
        ]
        given = {name: attrgetter(name)(config) for name, spec in shared if attrgetter(name)(config) != spec.default}
        flags = {name: value for name, value in (given | flags).items() if value is not None}
        flags["out"] = str(self.folder.path / name)
        words = [word for name, value in flags.items() for word in (f"--{name}", _as_word(value))]
        self.commands.append(shlex.join(["maekit", stage.name, *words]))
        say("")
        say(f"$ {self.commands[-1]}")
        finished = stage(**flags)
        self._keep("minutes spent", config.minutes - self._minutes_left())
        return finished

    def _minutes_left(self) -> float:
        return seconds_left(self.config.minutes - self._minutes_before) / 60

    def _keep(self, name: str, value: Any) -> None:
        self._plan[name] = value
        self.runtime.on_first(lambda: self.folder.store_plan(self._plan))


def _as_word(value: object) -> str:
    return json.dumps(value, separators=(",", ":")) if isinstance(value, bool | list) else without_secrets(str(value))
