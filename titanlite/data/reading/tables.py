"""CSV and TSV files, and the rules for a header that spreadsheets share with them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from titanlite.data.reading import rows
from titanlite.data.reading.rows import Cursor, ReadOptions, Row, RowsRead, row_too_long
from titanlite.data.reading.text_files import TextFile
from titanlite.errors import JobError

MOST_COLUMNS = 2**17


class Header:
    """Turns lists of cells into rows."""

    def __init__(self, cells: list[str], where: str, advice: str = ""):
        """`advice` ends the message for a row with the wrong number of cells."""
        # A spreadsheet pads the header with empty cells, and pandas leaves its index unnamed.
        while cells and not cells[-1].strip():
            cells.pop()
        self.cells, self.advice = cells, advice
        self.columns = [cell.strip() or f"column {n}" for n, cell in enumerate(cells, 1)]
        if twice := sorted(name for name, count in Counter(self.columns).items() if count > 1):
            raise JobError(
                f"{where}: the header names {', '.join(twice):.200} twice. Rename one of them."
            )

    def is_repeated_in(self, cells: list[str]) -> bool:
        """Files that were joined repeat their header."""
        return cells[: len(self.cells)] == self.cells

    def row(self, cells: list[str], where: str) -> Row:
        count = len(self.columns)
        if len(cells) < count or "".join(cells[count:]).strip():
            raise JobError(
                f"{where}: the row has {len(cells)} cells, but the header has {count} "
                f"({', '.join(self.columns):.200}). Remove any title above the column names"
                f"{self.advice}."
            )
        return Row(dict(zip(self.columns, cells, strict=False)), where)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool
    spaced: bool = False
    """Whether a space after a delimiter is left out of the cell."""


def read_table(file: TextFile, start: Cursor, options: ReadOptions) -> RowsRead:
    csv.field_size_limit(2**31 - 1)  # `continued` sets the limit.
    dialect = read_dialect(file, options)
    lines = table_lines(file, dialect)
    where, names = next(lines, ("", [])) if options.has_header else (file.title, [])
    advice = (
        f", and put double quotes around a cell that holds {dialect.delimiter!r} or a line break"
    )
    header = Header(list(options.column_names or names), where, advice)
    if start.passed > file.line_number:
        file.go_to(start)
    for where, cells in lines:
        if not header.columns:  # With neither header nor names, `datasets` numbers the columns.
            header = Header([str(number) for number in range(len(cells))], where, advice)
        if not (options.has_header and header.is_repeated_in(cells)):
            yield header.row(cells, where), file.cursor, None


def read_dialect(file: TextFile, options: ReadOptions) -> Dialect:
    """Find the delimiter from the header, and leave the file just before the header."""
    top = Cursor(0, options.skip_lines)
    file.go_to(top)
    first = next((line for line in iter(file.next_line, None) if line.strip(' ,;\t"')), "")
    if re.fullmatch(r"sep=.", first):  # Excel's hint, on a line of its own.
        return Dialect(first[-1], options.quoted)
    unquoted = re.sub(r'"[^"]*"', "", first)
    candidates = "\t,;|" if ".tsv" in file.title.lower() else ",;\t|"
    delimiter = options.delimiter or max(candidates, key=unquoted.count)
    if unquoted.count(delimiter) >= MOST_COLUMNS:
        raise JobError(
            f"{file.where}: the table has more than the limit of {MOST_COLUMNS:,} columns. "
            "Remove those that training does not need."
        )
    file.go_to(top)
    # A header typed as `a, b` shows that the spaces are not part of the cells.
    spaced = 0 < unquoted.count(delimiter) == unquoted.count(delimiter + " ")
    return Dialect(delimiter, options.quoted, spaced and options.has_header)


def table_lines(file: TextFile, dialect: Dialect) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each row that is not blank."""
    delimiter = dialect.delimiter
    for line in iter(file.next_line, None):
        where, number = file.where, file.line_number
        cells = line.split(delimiter)
        if dialect.quoted and ('"' in line or dialect.spaced):
            text = continued(line, file)
            reader = csv.reader(
                text, delimiter=delimiter, strict=True, skipinitialspace=dialect.spaced
            )
            try:
                cells = next(reader, [])
            except csv.Error as error:
                # Many TSV files have no quoting: there, `"Hi," she said` is a whole cell.
                if delimiter != "\t" or file.line_number > number or "end of data" in str(error):
                    raise JobError(
                        f"{where}: a cell starts with a double quote but does not end with one. "
                        'Put the whole cell in quotes, and double each quote inside it ("").'
                    ) from None
        if "".join(cells).strip():
            yield where, cells


def continued(first: str, file: TextFile) -> Iterator[str]:
    """A row's first line, and then as many more as a quoted cell needs."""
    where, length = file.where, len(first)
    yield first + "\n"
    for line in iter(file.next_line, None):
        if (length := length + len(line) + 1) > rows.LONGEST_ROW:
            raise row_too_long(where)
        yield line + "\n"
