"""The batch that the data gives to the training loop."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

IGNORE = -100
PADDING = -1


@dataclass(frozen=True)
class Batch:
    """One data-parallel rank's sequences of a step. Every array is `[sequences, seq_len]`.

    Every rank gets the same number of sequences in every step; sequences of padding make up
    the number.
    """

    input_ids: np.ndarray
    """Padding is token 0, and always comes at the end of a sequence."""
    labels: np.ndarray
    """The next token of the same example, or `IGNORE`. For a score head, only an example's last
    token has a label: its class, or 0 for a reward."""
    positions: np.ndarray
    """Restarts at 0 in each span that attends only to itself. Padding is such a span."""
    examples: np.ndarray
    """The index of the token's example within its sequence, or `PADDING`."""
    position: dict[str, Any] = field(default_factory=dict)
    """The data position after this step, as JSON. To resume, merge those of all ranks."""
    span: int | None = None
    """The length of every span that attends to itself, if it is known ahead to be the same in all
    of this data. Padding may cut a sequence's last span short."""
    groups: np.ndarray | None = None
    """Which group of its sequence a token belongs to. A group's examples follow each other, and are
    computed in one micro-batch: a pair's chosen and then its rejected example, or a KTO row's own
    and then its mismatched one. With None, each example is a group of its own."""
    values: np.ndarray | None = None
    """With `groups`, the number that the token's row gives: its class, KTO's 1 or 0, or a reward
    pair's margin. It is float32, and the other arrays are int64."""
