"""The batch that the data gives to the training loop."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

IGNORE = -100
PADDING = -1
FIRST, SECOND = 0, 1
"""An example's role in its group: a pair's chosen and rejected answer, or a KTO row's own example
and its mismatched one. A classifier's text is the first of a group of one."""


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
    computed in one micro-batch. With None, each example is a group of its own, and the arrays
    below are None too."""
    roles: np.ndarray | None = None
    """`FIRST` or `SECOND` for the token's example, or `PADDING`."""
    values: np.ndarray | None = None
    """float32. The number that the token's row gives: its class, KTO's 1 or 0, or a margin."""
    ids: np.ndarray | None = None
    """A hash of the example's tokens and of where its answer is. It is the same in every run."""
    answers: np.ndarray | None = None
    """bool. Whether the token's label belongs to an answer. Only ORPO has other labels: those of
    the chosen example's prompt."""
