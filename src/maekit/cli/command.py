"""A command is a config class and a function. The launchers, the `maekit` program and Python all call it."""

import gc
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, cast

from maekit.cli.parser import Parser
from maekit.common.clock import command_clock
from maekit.common.console import printable
from maekit.common.errors import MaekitError, require
from maekit.common.lifetime import end_on_second_interrupt
from maekit.common.objects import named_objects
from maekit.common.settings import Settings

P = ParamSpec("P")
R = TypeVar("R")
_INTERRUPTED = 130


class Command(Generic[P, R]):
    """Call it with the command's flags as keywords. A group of settings, such as `optim`, takes a dict."""

    def __init__(
        self,
        name: str,
        config_type: Callable[P, Any],
        run: Callable[..., R],
        show: Callable[[Any, R], None] | None = None,
        needs_out: bool = False,
    ) -> None:
        """`show` prints the result, and `needs_out` demands --out. Both are for the command line only."""
        self.name = name
        self.config_type = config_type
        self.run = run
        self.show = show
        self.needs_out = needs_out
        # For `help` and completion in a notebook.
        self.__doc__ = config_type.__doc__
        self.__wrapped__ = config_type

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        require(not args, f"Give {self.name} its settings by name, as in data=...")
        # Libraries add warning filters as they are imported.
        with command_clock(), warnings.catch_warnings(), named_objects(kwargs) as keywords:
            parser = self.parser()
            result: Any = self.execute(parser, parser.from_keywords(keywords))
            return cast(R, list(result) if isinstance(result, Iterator) else result)  # only a program streams it

    def main(self, argv: Sequence[str] | None = None) -> None:
        """Run as a program, in which an error is one line and an exit code."""
        gc.freeze()  # so that no collection, such as those at exit, visits all that was imported
        if argv is None:  # the process is ours alone
            end_on_second_interrupt()
        try:
            parser = self.parser()
            flags = parser.from_flags(sys.argv[1:] if argv is None else argv)
            require(not self.needs_out or flags.get("out") is not None, "Name the file to write with --out.")
            with command_clock(since_import=argv is None):
                result = self.execute(parser, flags)
            if self.show:
                self.show(parser.build(flags), result)
        except MaekitError as error:
            self._exit(str(error), error.exit_code)
        except OSError as error:
            self._exit(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.", 1)
        except KeyboardInterrupt:
            self._exit("interrupted.", _INTERRUPTED)

    def parser(self) -> Parser:
        return Parser(self.name, self.config_type)

    def execute(self, parser: Parser, flags: Settings) -> R:
        return self.run(parser.build(flags))

    def _exit(self, message: str, code: int) -> NoReturn:
        with suppress(OSError):  # the launcher or the terminal has gone
            print(printable(f"maekit {self.name}: {message}"), file=sys.stderr)
        raise SystemExit(code)
