"""Excel workbooks.

Excel stores `007` as the number 7 with a format, so each cell is turned back into text.
"""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Any

import numpy as np

from titanlite.data.reading import rows
from titanlite.data.reading.rows import Cursor, ReadOptions, RowsRead, row_too_long
from titanlite.data.reading.tables import Header
from titanlite.errors import JobError

LARGEST_WORKBOOK = 2**30  # Bytes, when unzipped. All of a workbook's text is held in memory.
# A format such as `$#,##0.00` or `0.0%`: text, whole digits, decimals, text.
NUMBER_FORMAT = re.compile(r"([^#0?]*)([#,]*0+)(?:\.(0*)#*)?([^#0?]*)")


def read_workbook(file: IO[bytes], name: str, start: Cursor, options: ReadOptions) -> RowsRead:
    header = None
    for number, where, cells, share in sheet_rows(file, name, options.sheet):
        if sum(map(len, cells)) > rows.LONGEST_ROW:
            raise row_too_long(where)
        if not "".join(cells).strip():
            continue
        if header is None:
            header = Header(cells, where, ", and give every column a name")
        elif number > start.passed and not header.is_repeated_in(cells):
            cells += [""] * (len(header.columns) - len(cells))  # Empty cells are not stored.
            yield header.row(cells, where), Cursor(0, number), share


def sheet_rows(
    file: IO[bytes], name: str, title: str | None
) -> Iterator[tuple[int, str, list[str], float]]:
    """Each row's number, place and cells, and the share of the sheet up to it."""
    if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > LARGEST_WORKBOOK:
        raise JobError(
            f"{name} expands to more than the limit of {LARGEST_WORKBOOK // 2**20:,} MiB. "
            "Save it as CSV."
        )
    with (
        closing(open_workbook(file, formulas=False)) as book,
        closing(open_workbook(file, formulas=True)) as formulas,
    ):
        sheet = chosen_sheet(book, name, title)
        both = (sheet, formulas[sheet.title])
        last = sheet.max_row or 1
        for view in both:
            view.reset_dimensions()  # Some programs store too small a size, which would drop rows.
        for number, (cells, sources) in enumerate(zip(*both, strict=True), 1):
            where = f"{name}, row {number}"
            for cell, source in zip(cells, sources, strict=True):
                if source.data_type == "f" and cell.value is None and cell.data_type != "str":
                    raise JobError(
                        f"{where}: the formula in {source.coordinate} has no stored result. "
                        "Open the file in a spreadsheet program and save it again."
                    )
            yield number, where, [cell_text(cell) for cell in cells], min(number / last, 1.0)


def open_workbook(file: IO[bytes], formulas: bool) -> Any:
    """openpyxl gives either the formulas or their stored results."""
    from openpyxl import load_workbook

    warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles and the like.
    return load_workbook(file, read_only=True, data_only=not formulas)


def chosen_sheet(book: Any, name: str, title: str | None) -> Any:
    if title in book.sheetnames:
        return book[title]
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    used = [
        sheet for sheet in visible if any(cell is not None for row in sheet.values for cell in row)
    ]
    if title is None and len(used) <= 1:
        return (used or visible)[0]
    titles = ", ".join(repr(sheet.title) for sheet in used)
    raise JobError(f"{name} has the sheets {titles}. Name one of them in data.subset.")


def cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):  # Excel writes a carriage return as `_x000D_`.
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime | datetime.time):
        format = cell.number_format.lower()
        if (
            isinstance(value, datetime.datetime)
            and "h" not in format
            and value.time() == datetime.time()
        ):
            return value.date().isoformat()
        return (
            str(value) if value.second or value.microsecond or "ss" in format else str(value)[:-3]
        )
    return "" if value is None else str(value)


def number_text(value: float, format: str) -> str:
    """The number as its format shows it, except that no digit is rounded away."""
    # Keep the part for positive numbers, without colours, padding and quotes. `[$€-407]` is `€`.
    format = re.sub(r'\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]', r"\1", format.split(";")[0])
    match = NUMBER_FORMAT.fullmatch(format)
    before, places, decimals, after = match.groups("") if match else ("", "0", "", "")
    size = abs(value) * (100 if "%" in before + after else 1)
    # Excel keeps 15 digits.
    digits = (
        str(size)
        if isinstance(size, int)
        else np.format_float_positional(size, 15, fractional=False, trim="-")
    )
    whole, _, fraction = digits.partition(".")
    whole = f"{int(whole):,}" if "," in places else whole.zfill(places.count("0"))
    fraction = fraction.ljust(len(decimals), "0")
    return f"{'-' * (value < 0)}{before}{whole}{'.' * bool(fraction)}{fraction}{after}".strip()
