"""Limits on a job's size. Each is far above what a real job needs, and keeps a refusal quick."""

import math
import re
from typing import Any

MOST_BYTES = 4 * 2**20  # In one job file.
MOST_LEVELS = 32  # Of nested tables and lists, of a dotted key, and of files that extend files.
MOST_FAULTS_SHOWN = 20
LARGEST_INTEGER = 2**64
LARGEST_NUMBER = 1e30  # Training multiplies settings in float32, which ends at 3e38.

TOO_DEEP = f"tables and lists are nested more than {MOST_LEVELS} levels deep."


def is_too_deep(value: Any, levels: int = MOST_LEVELS) -> bool:
    return levels < 0 or any(is_too_deep(item, levels - 1) for item in _items(value))


def value_fault(value: Any) -> str | None:
    """Why no key can take this value, if that is so. Free tables have no schema to catch it."""
    if isinstance(value, float) and not math.isfinite(value):
        return "expected a finite number."
    if isinstance(value, int | float):
        largest = LARGEST_INTEGER if isinstance(value, int) else LARGEST_NUMBER
        return (
            f"the number is too large; the limit is {largest:g}." * (abs(value) > largest) or None
        )
    # Python reads the bytes of an argument that are not UTF-8 as surrogates, which TOML lacks.
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        return "this is not valid UTF-8. If it is a file's name, rename the file."
    return next(filter(None, map(value_fault, _items(value))), None)


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, list) else []
