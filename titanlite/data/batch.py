"""What the data hands to the loop."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

IGNORE = -100
PADDING = -1


@dataclass(frozen=True)
class Batch:
    """One data-parallel rank's rows of a step. Every array is int64 `[rows, seq_len]`.

    Every rank gets the same number of rows in every step; rows of padding fill up.
    """

    input_ids: np.ndarray
    """0 in padding, which stands at a row's end."""
    labels: np.ndarray
    """The next token of the same example, or `IGNORE`."""
    positions: np.ndarray
    """Counts up from 0 in each span that attends to itself. A row's padding is such a span."""
    examples: np.ndarray
    """Which of its row's examples a token belongs to, from 0, or `PADDING`."""
    position: dict[str, Any] = field(default_factory=dict)
    """Where the data stands after this step, as JSON. The union over the ranks resumes it."""
    span: int | None = None
    """The length of every span that attends to itself, if it is known ahead to be the same in all
    of this data. Padding may cut a sequence's last span short."""
