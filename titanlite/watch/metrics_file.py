"""metrics.jsonl: one line of JSON for each logged step, even across resumes."""

import json
import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

NAME = "metrics.jsonl"

Record = dict[str, Any]
Write = Callable[[Record], None]


@contextmanager
def metrics_file(folder: Path, first_step: int) -> Iterator[Write]:
    """Yield a function that appends a record. Lines after `first_step` are dropped first."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / NAME).open("ab") as file:
        file.truncate(_end_of_step(folder / NAME, first_step) if first_step and file.tell() else 0)

        def write(record: Record) -> None:
            # JSON has no NaN or infinity, and strict readers refuse Python's spelling of them.
            finite = {
                key: None if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in record.items()
            }
            file.write(json.dumps(finite).encode() + b"\n")
            file.flush()

        yield write


def read_metrics(path: Path) -> Iterator[Record]:
    """The whole lines of a file that may still be growing."""
    with path.open("rb") as file:
        yield from filter(None, map(_parse, file))


def _end_of_step(path: Path, step: int) -> int:
    """The offset just after the last complete line up to `step`, found by reading backwards."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            record = _parse(text[start:end])
            if record and record["step"] <= step:
                break
            end = start
        return end


def _parse(line: bytes) -> Record | None:
    """None for a line that a kill or a power cut has left incomplete."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and "step" in record else None
