"""JSON Lines and JSON arrays, parsed one row at a time."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from titanlite.data.reading import rows
from titanlite.data.reading.rows import START, Cursor, ReadOptions, Row, RowsRead, row_too_long
from titanlite.data.reading.text_files import BOM, TextFile
from titanlite.errors import JobError

DEEPEST = 100  # Levels of lists and objects in a row.
TOO_DEEP = f"lists and objects are nested more than {DEEPEST} levels deep"
TOO_LARGE = "a number is too large to hold (to keep it as text, put it in quotes)"
BLOCK = 2**16  # Characters that are read at once.
LONGEST_WORD = 16  # A parse that fails this near the end of a block may have met half of `false`.


class TypedNumber(float):
    """A JSON number that a template prints as it was typed: `1.50`, not `1.5`."""

    def __init__(self, text: str):
        if math.isinf(self) and "Infinity" not in text:
            raise ValueError(TOO_LARGE)
        self.text = text

    def __str__(self) -> str:
        return str(self.text)


def parse_constant(text: str) -> TypedNumber | None:
    """A missing cell of a pandas table becomes `NaN` when Python writes it as JSON."""
    return None if text == "NaN" else TypedNumber(text)


JSON = json.JSONDecoder(parse_float=TypedNumber, parse_constant=parse_constant, strict=False)


def parse_json(text: str) -> Any:
    """Parse JSON within the limits on data. Raises a `ValueError` that gives the reason."""
    value, end = parse_value(text, len(text) - len(text.lstrip()))
    if end < len(text) and not text[end:].isspace():
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def parse_value(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start`, and the index after it."""
    try:
        value, end = JSON.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:  # Python also refuses to parse an integer of thousands of digits.
        raise ValueError(TOO_LARGE) from None
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > DEEPEST and is_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value, end


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(DEEPEST):
        if not level:
            break
        children = (part.values() if isinstance(part, dict) else part for part in level)
        level = [c for c in itertools.chain.from_iterable(children) if type(c) in (dict, list)]
    return bool(level)


def bad_json(error: ValueError, where: str) -> JobError:
    reason = str(error)
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        reason = f"this is not valid JSON ({error.msg}, near {near!r})"
    return JobError(f"{where}: {reason}. Correct or remove the row.")


def json_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise JobError(f'{where}: a row must be a JSON object, such as {{"text": "..."}}.')
    # A template would render each of these columns as one long cell, with no error.
    first = next(iter(value.values()), None)
    if isinstance(first, dict) and all(map(is_keyed_by_row_number, value.values())):
        raise JobError(
            f"{where}: this holds whole columns, not a row. "
            'From pandas, save with to_json(path, orient="records").'
        )
    return Row(value, where)


def is_keyed_by_row_number(cell: Any) -> bool:
    return isinstance(cell, dict) and "".join(cell).isdigit()


def read_json(file: TextFile, start: Cursor, options: ReadOptions) -> RowsRead:
    """JSON Lines or an array, whichever the file holds: people save both under both suffixes."""
    if options.field or not has_a_row_on_each_line(file):
        parser = BlockParser(file)
        values = parser.field_values(options.field) if options.field else parser.values()
        for number, value in itertools.islice(enumerate(values, 1), start.passed, None):
            row = json_row(value, f"{file.title}, line {parser.value_line} (row {number})")
            yield row, Cursor(0, number), None
        return
    file.go_to(start)
    for line in iter(file.next_line, None):
        if line and not line.isspace():
            try:
                value = parse_json(line)
            except ValueError as error:
                raise bad_json(error, file.where) from None
            yield json_row(value, file.where), file.cursor, None


def has_a_row_on_each_line(file: TextFile) -> bool:
    if file.read(BLOCK).removeprefix(BOM).lstrip().startswith("["):
        return False
    file.go_to(START)
    return next(filter(None, map(str.strip, iter(file.next_line, None))), "").endswith("}")


class BlockParser:
    """Parses values that may span lines, holding little more than one of them in memory."""

    def __init__(self, file: TextFile):
        file.go_to(START)
        self.file, self.text, self.at = file, file.read(BLOCK).removeprefix(BOM), 0
        self.line = self.value_line = 1

    @property
    def where(self) -> str:
        return f"{self.file.title}, line {self.line}"

    def values(self) -> Iterator[Any]:
        """The items of an array, or the objects of a file that has no brackets around them."""
        open_arrays = 0
        while True:
            gap = self.skip(r"[\s,\[\]]*")
            open_arrays += gap.count("[") - gap.count("]")
            if open_arrays > DEEPEST:
                raise bad_json(ValueError(TOO_DEEP), self.where)
            if not self.next_character():
                break
            yield self.value()
        if open_arrays > 0:
            raise self.cut_short()

    def field_values(self, field: str) -> Iterator[Any]:
        """The items of the list under one key of the file's object. A string is a `text` row."""
        self.skip(r"[\s{]*")
        while self.next_character() == '"':
            key = self.value()
            self.skip(r"[\s:]*")
            if key == field and self.next_character() == "[":
                self.at += 1
                self.skip(r"\s*")
                while self.next_character() != "]":
                    if not self.next_character():
                        raise self.cut_short()
                    value = self.value()
                    yield {"text": value} if isinstance(value, str) else value
                    self.skip(r"[\s,]*")
                return
            self.value()
            self.skip(r"[\s,]*")
        raise JobError(f'{self.file.title} has no list under "{field}", which its README names.')

    def cut_short(self) -> JobError:
        return JobError(f"{self.where}: the array has no ]. Is the file cut short?")

    def next_character(self) -> str:
        """What follows the last `skip`; empty at the end of the file."""
        return self.text[self.at : self.at + 1]

    def skip(self, pattern: str) -> str:
        """Pass over the characters that match `pattern`, and return them."""
        while True:
            match = re.compile(pattern).match(self.text, self.at)
            assert match, "every pattern matches the empty string"
            if match.end() < len(self.text) or not self.read_more():
                self.advance(match.end())
                return match[0]

    def value(self) -> Any:
        while True:
            try:
                value, end = parse_value(self.text, self.at)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self.text) - LONGEST_WORD
                if (near_end or error.msg.startswith("Unterminated")) and self.read_more():
                    continue
                self.file.check(self.text[self.at : error.pos + 2], self.line)
                self.advance(error.pos)
                raise bad_json(error, self.where) from None
            except ValueError as error:
                raise bad_json(error, self.where) from None
            if end < len(self.text) - LONGEST_WORD or not self.read_more():  # A number may go on.
                self.file.check(self.text[self.at : end], self.line)
                self.value_line = self.line
                self.advance(end)
                return value

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def read_more(self) -> bool:
        """Double the unparsed text, so that a long row is parsed only a few times over."""
        held = len(self.text) - self.at
        if held > rows.LONGEST_ROW:
            raise row_too_long(self.where)
        if more := self.file.read(max(BLOCK, min(held, rows.LONGEST_ROW + 1 - held))):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
