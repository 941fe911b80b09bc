"""Which side of `validation.holdout` a row falls on.

The choice is a hash of the cells that training reads. So rows that differ only in an id stay
together, and the choice does not depend on the seed, the model or the order of the rows. Rows with
different cells can still give the same example; `corpus.py` finds those by their tokens.

A pair's answers and a row's label are not hashed, so all pairs for one prompt stay together, and so
do all labels for one text.

Stored runs resume on the same split, so the hash of a row must not change between releases.
"""

import hashlib
import json
import re
from functools import cache

from titanlite.config.schema import DataFormat
from titanlite.data.reading.rows import Row

MAIN_COLUMNS = {"text", "messages", "conversations", "prompt", "instruction", "input_ids"}
SHAPE_COLUMNS = MAIN_COLUMNS | {
    *("completion", "input", "context", "output", "response", "labels", "system", "tools")
}


class RowHasher:
    def __init__(self, format: DataFormat):
        templates = filter(None, [format.text, format.prompt, format.response, format.system])
        # Only a template's expressions and statements can name a column; its prose cannot.
        self.code = " ".join(re.findall(r"(?s)\{[{%].*?[%}]\}", " ".join(templates)))
        self.by_shape = format.text is None and format.prompt is None
        self.reads = cache(self._reads)

    def _reads(self, column: str) -> bool:
        if self.by_shape and column.strip().lower() in SHAPE_COLUMNS:
            return True
        return column in self.code and bool(
            re.search(rf"(?<!\w){re.escape(column)}(?!\w)", self.code)
        )

    def point(self, row: Row) -> float:
        """A number from 0 to 1. The row is held out if this is below `validation.holdout`."""
        cells = {column: cell for column, cell in row.values.items() if self.reads(column)}
        known = not self.by_shape or any(name.strip().lower() in MAIN_COLUMNS for name in cells)
        text = json.dumps(cells if cells and known else row.values, sort_keys=True, default=str)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big") / 2**48
