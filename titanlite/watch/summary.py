"""Printing the start-up summary."""

import logging

from rich.table import Column, Table
from rich.text import Text

from titanlite.errors import printable
from titanlite.watch.console import console, draws_bars

log = logging.getLogger(__name__)


def show_summary(lines: dict[str, str]) -> None:
    """Print labels and texts in two columns. They are wrapped only on a terminal."""
    if draws_bars():
        table = Table.grid(Column(style="bold cyan"), Column(overflow="fold"), padding=(0, 2))
        for label, text in lines.items():
            table.add_row(Text(label), Text(printable(text)))
        console.print(table, "")
    else:
        width = max(map(len, lines), default=0)
        for label, text in lines.items():
            log.info("%-*s  %s", width, label, text.replace("\n", "\n" + " " * (width + 2)))
