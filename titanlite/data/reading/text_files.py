"""Decoding a text file into lines, and reading plain text as documents."""

import io
from typing import IO

from titanlite.data.reading import rows
from titanlite.data.reading.rows import Cursor, ReadOptions, Row, RowsRead, row_too_long
from titanlite.errors import JobError

LONGEST_DOCUMENT = 2**27  # Bytes. A longer text file is cut into documents at line ends.
BLOCK = 2**16  # The characters of a document that are read at a time.
BOM = "\ufeff"


class TextFile(io.TextIOWrapper):
    """A file's text, which knows the cursor after the last line that was read."""

    def __init__(self, file: IO[bytes], title: str, encoding: str | None):
        # Undecodable bytes become lone surrogates, so that `check` can name their line.
        super().__init__(file, encoding or "utf-8", "surrogateescape", newline="")
        self.file, self.title, self.is_utf8 = file, title, encoding is None
        self.offset = self.line_number = 0

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.offset, self.line_number)

    @property
    def where(self) -> str:
        return f"{self.title}, line {self.line_number}"

    def go_to(self, cursor: Cursor) -> None:
        self.seek(0)
        self.offset = self.line_number = 0
        if cursor.offset and self.is_utf8:  # Offsets count UTF-8 bytes.
            self.file.seek(cursor.offset)
            self.offset, self.line_number = cursor
        while self.line_number < cursor.passed and self.whole_line():
            pass

    def whole_line(self) -> str:
        """The next line with its line break, or an empty string at the end of the file."""
        if line := self.readline(rows.LONGEST_ROW + 1):
            self.line_number += 1
            if len(line) > rows.LONGEST_ROW:
                raise row_too_long(self.where)
            self.offset += self.check(line, self.line_number)
        return line

    def whole_lines(self) -> str:
        """About a block of whole lines. Only line feeds are counted as line breaks."""
        first_line, block = self.line_number + 1, self.read(BLOCK)
        rest = self.readline(rows.LONGEST_ROW + 1)
        self.line_number += block.count("\n")
        if len(block.rpartition("\n")[2].rpartition("\r")[2]) + len(rest) > rows.LONGEST_ROW:
            raise row_too_long(f"{self.title}, line {self.line_number + 1}")
        self.line_number += rest.count("\n")
        text = block + rest
        if "\0" in text:  # `check` looks for one only at the start of what it is given.
            for line in io.StringIO(text, newline=""):
                self.check(line, first_line)
                first_line += line.endswith("\n")
        self.offset += self.check(text, first_line)
        return text

    def next_line(self) -> str | None:
        """The next line without its line break or a byte-order mark, or None at the end."""
        line = self.whole_line()
        return line.rstrip("\r\n").removeprefix(BOM) if line else None

    def check(self, text: str, first_line: int) -> int:
        """Stop if `text` was not decoded cleanly. Return its size in UTF-8."""
        if "\0" in text[:2]:  # UTF-16 without a byte-order mark would pass for UTF-8.
            raise self.undecodable(first_line)
        try:
            return len(text) if text.isascii() else len(text.encode())
        except UnicodeEncodeError as error:
            raise self.undecodable(first_line + text.count("\n", 0, error.start)) from None

    def undecodable(self, line: int | None) -> JobError:
        where = f"{self.title}, line {line}" if line else self.title
        return JobError(
            f"{where}: this is not {self.encoding.upper()} text. Set data.encoding to the file's "
            'encoding (on Windows, often "cp1252" or "utf-16"), or save the file as UTF-8.'
        )


def read_text(file: TextFile, start: Cursor, options: ReadOptions) -> RowsRead:
    """Each document, paragraph or line is a row with the one column `text`."""
    file.go_to(start)
    while True:
        where = f"{file.title}, line {file.line_number + 1}"
        if not (text := next_text(file, options.sample_by)):
            return
        if options.sample_by == "document":  # Blank lines at the end are not part of the text.
            text = text[: text.find("\n", len(text.rstrip())) + 1 or None]
        elif options.sample_by == "paragraph":
            text = text.removesuffix("\n\n")
        elif not options.keep_linebreaks:
            text = text.removesuffix("\n")
        yield Row({"text": text.removeprefix(BOM)}, where), file.cursor, None


def next_text(file: TextFile, sample_by: str) -> str:
    """The next document, paragraph or line, with every kind of line break turned into `\\n`."""
    text, start = io.StringIO(newline=None), file.offset
    # A document is read in blocks, which is faster, until its limit is near. A character takes
    # at most four bytes, so the cut still falls after the line that passes the limit.
    in_blocks = sample_by == "document" and file.is_utf8
    while in_blocks and file.offset - start + 4 * BLOCK <= LONGEST_DOCUMENT:
        in_blocks = bool(text.write(file.whole_lines()))
    while file.offset - start <= LONGEST_DOCUMENT and (line := file.whole_line()):
        ends_paragraph = sample_by == "paragraph" and text.tell() and line[0] in "\r\n"
        text.write(line)
        # The cursor seeds a stream's packing. Stored runs counted only line feeds in a document.
        if sample_by == "document" and file.is_utf8 and not line.endswith("\n"):
            file.line_number -= 1
        if sample_by == "line" or ends_paragraph:
            break
    return text.getvalue()
