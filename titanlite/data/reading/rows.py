"""Rows of a data file, places in that file, and the options that say how to read it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from titanlite.errors import JobError

LONGEST_ROW = 2**27  # Characters. That is about 30 million tokens.


class Row(NamedTuple):
    """One record of a data file, before any template or tokenizer has seen it."""

    values: dict[str, Any]
    """The cells, by column."""
    where: str
    """Its place, for messages: `train.csv, line 7`."""


class Cursor(NamedTuple):
    """A place in a file at which reading can resume."""

    offset: int = 0
    """The byte in the uncompressed file, or 0 if the reader must count its way there."""
    passed: int = 0
    """The number of lines or rows before it."""


START = Cursor()

# What a format's reader yields: a row, the cursor after it, and the share of the file that has
# been read. The share is None where the position in the file shows it.
RowsRead = Iterator[tuple[Row, Cursor, float | None]]


class Record(NamedTuple):
    row: Row
    after: Cursor
    share: float
    """The share of the file that had been read when this row was."""


@dataclass(frozen=True)
class ReadOptions:
    """`encoding` and `sheet` come from the job. The README of a Hub set can set all but `sheet`."""

    encoding: str | None = None
    sheet: str | None = None
    # CSV and TSV
    delimiter: str | None = None
    quoted: bool = True
    skip_lines: int = 0
    has_header: bool = True
    column_names: list[str] | None = None
    # JSON
    field: str | None = None
    # Plain text
    sample_by: Literal["document", "paragraph", "line"] = "document"
    keep_linebreaks: bool = False
    # Parquet
    filters: list[Any] | None = None
    columns: list[str] | None = None

    def changed(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {
            f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default
        }


def row_too_long(where: str) -> JobError:
    return JobError(
        f"{where}: the row is longer than the limit of {LONGEST_ROW:,} characters. Split it into "
        "shorter rows, or check that the file is in the format that its name says."
    )
