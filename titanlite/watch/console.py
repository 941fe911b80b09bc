"""Standard error: messages, and progress as a bar on a terminal or as plain lines in a log."""

import io
import logging
import os
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from titanlite.errors import printable

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


class PipeSafeConsole(Console):
    def on_broken_pipe(self) -> None:
        """Keep running. Ctrl-C also kills a `tee`, and rich would exit before the run saves."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


# Messages quote users' text, so nothing in them is read as markup.
console = PipeSafeConsole(stderr=True, markup=False, emoji=False, highlight=False)


class ConsoleHandler(logging.Handler):
    """Prints through the console, so that a message lands above a bar that is being drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        text, style = printable(self.format(record)), ""
        if record.levelno >= logging.WARNING:
            text = f"{record.levelname.lower()}: {text}"
            style = "yellow" if record.levelno == logging.WARNING else "red"
        try:
            console.print(text, style=style, soft_wrap=not console.is_interactive)
        except OSError:  # A log on a full disk must not stop training.
            self.handleError(record)


def set_up_logging(rank: int = 0, shown: bool = True, color: bool = True) -> None:
    """Print the package's messages. A rank that is not `shown` prints only its errors."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Like standard error, it must work in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = ConsoleHandler()
    handler.setFormatter(logging.Formatter(f"[rank {rank}] %(message)s" if rank else None))
    for name in ("titanlite", "__main__"):  # A module run with -m has the second name.
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO if shown else logging.ERROR)
    if not color:
        console.no_color = True
    if rank:  # Two ranks' bars would draw over each other.
        console.is_interactive = False


def draws_bars() -> bool:
    return console.is_interactive and log.isEnabledFor(logging.INFO)


class Bar(Progress):
    """A bar with its figures on a line of their own, which wraps where the terminal is narrow."""

    figures = ""

    def __init__(self, description: str, total: float | None) -> None:
        super().__init__(
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            console=console,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self.task = self.add_task(printable(description), total=total)

    def show(self, done: float, figures: list[str]) -> None:
        self.figures = "  ".join(text.replace(" ", "\N{NO-BREAK SPACE}") for text in figures)
        self.update(self.task, completed=done)

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield Text(textwrap.fill(self.figures, console.width))  # rich would break inside a figure.


def time_left(seconds: float) -> str:
    return f"{timedelta(seconds=round(seconds))} left"


@contextmanager
def progress(description: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`, to call as work is done. Short work leaves no line in the log."""
    done = 0
    started = last_line = monotonic()
    bar = Bar(description, total) if draws_bars() else None

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        now = monotonic()
        figures = [f"{done:,} of {total:,} {unit}" if total else f"{done:,} {unit}"]
        if total and 0 < done <= total:
            figures.append(time_left((now - started) * (total - done) / done))
        if bar:
            bar.show(done, figures)
        elif now - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            log.info("%s: %s", description, ", ".join(figures))

    if bar is None:
        yield advance
    else:
        bar.live.transient = True
        with bar:
            yield advance
