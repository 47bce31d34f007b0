"""Messages and progress. They go to stderr, from the first process only; results go to stdout."""

import html
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

T = TypeVar("T")
_PLAIN_LINE_SECONDS, _NOTEBOOK_SECONDS = 10, 0.5
# `accelerate launch` pipes stderr, so under it the terminal can be reached only through stdout.
_ON_STDOUT = "ACCELERATE_MIXED_PRECISION" in os.environ and sys.stdout.isatty()
_QUIET_SECONDS = 5


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A run that has lost its launcher or its terminal must still save."""
        self.quiet = True


_console = _Console(stderr=not _ON_STDOUT, force_jupyter=False, markup=False, highlight=False, emoji=False)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that a file name cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    if is_first_process():
        with suppress(OSError):  # the terminal has closed
            _console.print(printable(text), soft_wrap=True)


@contextmanager
def announced(text: str) -> Iterator[None]:
    """Say what is going on, if it takes more than a moment."""
    timer = threading.Timer(_QUIET_SECONDS, say, [text])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if not is_first_process():
        return
    table = Table(box=None, pad_edge=False)
    for column, title in enumerate(header):
        table.add_column(title, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    Console(
        force_jupyter=False, markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160
    ).print(table)


class Bar:
    """A progress bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, title: str, total: int, done: int = 0, *, hidden: bool = False) -> None:
        self._title = title
        self._total = total
        self._done = self._done_at_start = done
        self._note = ""
        self._started = self._last_line = time.monotonic()
        self._hidden = hidden
        self._in_notebook = "ipykernel" in sys.modules and not hidden
        self._live = _console.is_terminal and is_first_process() and not hidden and not self._in_notebook
        self._display: Any = None
        # The note gives way on a narrow terminal.
        note = TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=True, ratio=1))
        columns = (title, BarColumn(bar_width=10), MofNCompleteColumn(), TimeRemainingColumn(), note)
        self._progress = Progress(*columns, console=_console, refresh_per_second=2, redirect_stdout=False, expand=True)
        self._task = self._progress.add_task(title, total=total, completed=done, note="")

    def __enter__(self) -> Self:
        if self._live:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._progress.stop()
        if self._display:
            self._print_line(always=True)

    def advance(self, count: int = 1) -> None:
        self._done += count
        self._progress.advance(self._task, count)
        self._print_line()

    def note(self, text: str, *, always: bool = False) -> None:
        """Show text beside the bar. With `always`, a plain line is printed even if the last one is recent."""
        self._note = text
        self._progress.update(self._task, note=text)
        self._print_line(always)

    def _print_line(self, always: bool = False) -> None:
        now = time.monotonic()
        gap = _NOTEBOOK_SECONDS if self._in_notebook else _PLAIN_LINE_SECONDS
        if self._live or self._hidden or not (always or now - self._last_line > gap):
            return
        self._last_line = now
        pace = (now - self._started) / max(1, self._done - self._done_at_start)
        left = timedelta(seconds=round(pace * (self._total - self._done)))
        line = "  ".join(filter(None, [f"{self._title} {self._done}/{self._total}", self._note, f"{left} left"]))
        (self._show_in_notebook if self._in_notebook else say)(line)

    def _show_in_notebook(self, line: str) -> None:
        """One output, which is changed in place."""
        from IPython.display import DisplayHandle

        shown = {
            "text/html": f'<progress value="{self._done}" max="{self._total}"></progress> {html.escape(line)}',
            "text/plain": line,
        }
        if self._display:
            self._display.update(shown, raw=True)
        else:
            self._display = DisplayHandle()
            self._display.display(shown, raw=True)


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with Bar(title, total, hidden=not total) as bar:
        for item in items:
            yield item
            bar.advance()
