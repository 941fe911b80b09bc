"""Read a row's cells: as text, as the lists that they spell out, or through the job's templates."""

import ast
import json
import re
from collections import Counter
from typing import Any

import jinja2

from titanlite.data.examples.sandbox import Sandbox, Template
from titanlite.data.reading.json_files import parse_json

MAX_PYTHON_TEXT = 2**22
"""Characters. Python's parser takes a few hundred bytes of memory for each."""
_LOOKS_LIKE_PYTHON = re.compile(r"""\s*[\[{(][\[{(\s]*(?:['"]|array\()""")
_NUMPY_LINE_BREAK = re.compile(r"(?<=[})\]])\n (?=[{\[(]|array\()")


class RowError(Exception):
    """A row that cannot become an example. The encoder adds the row's place to the message."""


def as_text(value: Any) -> str:
    """A cell as it was typed: null is empty, and lists, objects and booleans are JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes) or (callable(value) and not isinstance(value, jinja2.Undefined)):
        raise RowError(f"a value of type {type(value).__name__} stands where text should.")
    return "" if value is None else str(value)


def parsed(value: Any, what: str) -> Any:
    """A list or an object that may be stored as text: as JSON, or as pandas writes it to CSV."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ValueError as error:
        if len(value) <= MAX_PYTHON_TEXT and _LOOKS_LIKE_PYTHON.match(value):
            try:
                return _python_literal(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                pass
        raise RowError(f"{what} is not valid JSON ({error}).") from error


def _python_literal(text: str) -> Any:
    """Nothing is run. NumPy prints arrays without commas, and inner ones as `array([...])`."""
    tree = ast.parse(_NUMPY_LINE_BREAK.sub(", ", text.strip()), mode="eval")
    return parse_json(json.dumps(ast.literal_eval(_UnwrapArrays().visit(tree))))


class _UnwrapArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing, however the file's format spells that."""
    return value is None or (isinstance(value, str | list | dict) and value in ("", "[]", [], {}))


def usual_names(values: dict[str, Any]) -> dict[str, Any]:
    """The row with names such as ` Prompt` in lower case, unless two would then be the same."""
    usual = {name: str(name).strip().lower() for name in values}
    counts = Counter(usual.values())
    return {new if counts[new] == 1 else name: values[name] for name, new in usual.items()}


def column_names(values: dict[str, Any]) -> str:
    return ", ".join(map(repr, values)) or "none"


def failure_reason(error: Exception) -> str:
    """Why a template failed. Some errors have no message of their own."""
    if isinstance(error, RecursionError):
        return "it calls itself without end, or the row is nested too deeply"
    return f"{str(error) or type(error).__name__:.500}".rstrip(".")


_SANDBOX = Sandbox(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=as_text)


class ColumnTemplate:
    """A template of the job, such as `data.text` or `data.prompt`."""

    def __init__(self, key: str, source: str) -> None:
        self._key, self._source = key, source
        self._words = set(re.findall(r"\w+", source))
        self._template = Template(
            _SANDBOX,
            source,
            f"data.{key} is not a valid Jinja template",
            "A column whose name has a space is {{ row['my column'] }}.",
        )

    def mentions(self, column: str) -> bool:
        if re.search(r"\brow\b(?!\s*\[\s*['\"]|\.\w+\b(?!\())", self._source):
            return True  # It uses the row as a whole.
        return column in (self._words if column.isidentifier() else self._source)

    def render(self, values: dict[str, Any]) -> str:
        cells = {name: "" if value is None else value for name, value in values.items()}
        try:
            return self._template.render({**cells, "row": cells})
        except Exception as error:  # A template can raise whatever Python can.
            raise RowError(
                f"data.{self._key} fails: {failure_reason(error)}. "
                f"The row's columns are {column_names(values)}."
            ) from error
