"""Read the rows of a classifier: a text, and the name of its class."""

import re
import unicodedata
from typing import Any

from titanlite.config.schema import DataFormat
from titanlite.data.examples import shapes
from titanlite.data.examples.columns import RowError, as_text, column_names, is_blank, usual_names
from titanlite.data.examples.shapes import Document, ShapeReader

_LABEL_COLUMNS = ("label", "labels")


class ClassReader(ShapeReader):
    def __init__(self, format: DataFormat) -> None:
        super().__init__(format, vocab_size=0)

    def read(self, values: dict[str, Any], unread: set[str], answered: bool = True) -> Document:
        """The row's text. Adds the columns that neither it nor the label reads to `unread`."""
        cells = usual_names(values)
        read = {"text"} - self._templates.keys() | {self._label_column(cells)}
        unread.update(
            str(name)
            for name, usual in zip(values, cells, strict=True)
            if usual not in read and values[name] is not None and not self._mentions(name)
        )
        if "text" in self._templates:
            return Document(self._templates["text"].render(values))
        if "text" not in cells:
            raise _missing(values, "text")
        if not is_blank(cells.get("text_pair")):
            raise RowError(
                "the row has two texts. Say in the job file how to join them, as in:\n\n[data]\n"
                'text = "{{ text }}\\n{{ text_pair }}"'
            )
        return Document(shapes.prose(cells, "text"))

    def label(self, values: dict[str, Any]) -> str:
        """The name of the row's class, spelled the same for every file format. It may be empty."""
        if "label" in self._templates:
            name = self._templates["label"].render(values).strip()
        elif column := self._label_column(cells := usual_names(values)):
            name = as_text(cells[column]).strip()
        else:
            raise _missing(values, "label")
        if name.startswith("[") and name.endswith("]") and re.match(r"""\[[\d'"\]]""", name):
            raise RowError(
                f"the label is a list, {name:.60}, but a classifier learns one class for each "
                "row. Say in data.label which it is."
            )
        return usual_label(name)

    def _label_column(self, cells: dict[str, Any]) -> str | None:
        if "label" in self._templates:
            return None
        return next((name for name in _LABEL_COLUMNS if name in cells), None)


def usual_label(name: str) -> str:
    """Spreadsheets write `TRUE` for true, and pandas writes `1.0` for 1 if a cell is empty."""
    name = unicodedata.normalize("NFC", name)
    if name.lower() in ("true", "false"):
        return name.lower()
    return name.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", name) else name


def _missing(values: dict[str, Any], key: str) -> RowError:
    return RowError(
        f"the row has no column `{key}`; its columns are {column_names(values)}. Say in the job "
        f'file where the {key} is, as in:\n\n[data]\n{key} = "{{{{ column }}}}"'
    )
