"""What an objective is told about a micro-batch: its labels, and the rows that they belong to.

A row of the data gives one example, or two if it is a pair. Tensors with a value for each example
are `[rows, examples in a row]`. So that their shape does not follow the data, they are padded to
as many rows as the micro-batch has labels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from titanlite.data.batch import IGNORE, PADDING, Batch


@dataclass
class Examples:
    """A rank's batch as examples, numbered in order, on the host."""

    batch: Batch
    put: Callable[[np.ndarray], Tensor]
    """Copies an array to the device."""
    gather: Callable[[Any], list[Any]]
    """Collects a value from the host of every rank."""
    reference: np.ndarray | None = None
    """Each example's log-probability under the reference. NaN if the policy still equals it."""
    baseline: Tensor | None = None
    """The mean of `Objective.baseline` over the global batch."""

    @property
    def per_row(self) -> int:
        return 1 if self.batch.groups is None else 2

    @cached_property
    def starts(self) -> np.ndarray:
        """The index of each example's first token in the flattened batch."""
        examples = self.batch.examples
        return np.flatnonzero((np.diff(examples, prepend=PADDING) != 0) & (examples != PADDING))

    @cached_property
    def numbers(self) -> np.ndarray:
        """For each token of the flattened batch, the number of its example, or `PADDING`."""
        examples = self.batch.examples.ravel()
        numbers = np.searchsorted(self.starts, np.arange(len(examples)), side="right") - 1
        return np.where(examples == PADDING, PADDING, numbers)

    @cached_property
    def slices(self) -> list[slice]:
        """Each example's place in the flattened batch."""
        stops = self.starts + self.sums(np.ones(len(self.numbers))).astype(np.int64)
        return list(map(slice, self.starts, stops))

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of each example's trained tokens."""
        return self.sums(self.batch.labels.ravel() != IGNORE)

    @cached_property
    def mean_lengths(self) -> np.ndarray:
        """The mean of `lengths` over the rows of the global batch, for each example of a row."""
        lengths = self.lengths.reshape(-1, self.per_row)
        rows, *tokens = np.sum(self.gather([len(lengths), *lengths.sum(0).tolist()]), axis=0)
        return np.maximum(np.array(tokens) / max(rows, 1), 1)

    def sums(self, per_token: np.ndarray) -> np.ndarray:
        """For each example, the sum of a value that every token of the flattened batch has."""
        real = self.numbers != PADDING
        return np.bincount(self.numbers[real], per_token[real], len(self.starts))

    def only(self, kept: np.ndarray) -> Batch:
        """The batch with every example that is not `kept` turned into padding."""
        batch = self.batch
        keep = np.append(kept, False)[self.numbers].reshape(batch.examples.shape)
        labels, examples = (
            np.where(keep, batch.labels, IGNORE),
            np.where(keep, batch.examples, PADDING),
        )
        return replace(batch, labels=labels, examples=examples)


class Targets:
    """Nothing but the labels is copied to the device until an objective asks for it."""

    def __init__(self, labels: Tensor, origins: np.ndarray, examples: Examples) -> None:
        """`origins` has each label's index in the flattened batch, or -1 if it is skipped."""
        self.labels = labels
        """For each scored token, the token that should follow or the class. Negative: skipped."""
        self._origins, self._examples = origins, examples

    def per_example(self, per_token: Tensor) -> Tensor:
        """The sum of `per_token` over each example's trained tokens."""
        rows, per_row = len(self.labels), self._examples.per_row
        trained = torch.where(self.labels >= 0, per_token.float(), 0.0)
        sums = trained.new_zeros(rows * per_row).index_add(0, self._slots, trained)
        return sums.view(rows, per_row)

    def total(self, per_row: Tensor) -> Tensor:
        """The sum of `per_row` over the rows that are not padding."""
        return torch.where(self.real, per_row, 0.0).sum()

    @cached_property
    def real(self) -> Tensor:
        """`[rows]`: which rows are not padding."""
        return self._examples.put(np.arange(len(self.labels)) < len(self._rows))

    @cached_property
    def lengths(self) -> Tensor:
        """The number of each example's trained tokens. It is 1 in padding, to be divided by."""
        return self._on_device(self._examples.lengths).clamp(min=1)

    @cached_property
    def mean_lengths(self) -> Tensor:
        """`[examples in a row]`: the mean of `lengths` over the whole global batch."""
        return self._examples.put(self._examples.mean_lengths.astype(np.float32))

    @cached_property
    def values(self) -> Tensor:
        """`[rows]`: the number that came with the row, such as KTO's label. Otherwise 0."""
        values, starts = self._examples.batch.values, self._examples.starts
        each = np.zeros(len(starts)) if values is None else values.ravel()[starts]
        return self._on_device(each)[:, 0]

    @property
    def baseline(self) -> Tensor:
        assert self._examples.baseline is not None, "The objective must set has_baseline."
        return self._examples.baseline

    def log_ratios(self, log_probs: Tensor) -> Tensor:
        """Each example's summed `log_probs`, less that of the model that the run started from."""
        reference = self._examples.reference
        assert reference is not None, "The objective must set uses_reference."
        scored, unchanged = map(self._on_device, (np.nan_to_num(reference), np.isnan(reference)))
        return log_probs - torch.where(unchanged > 0, log_probs.detach(), scored)

    @cached_property
    def _rows(self) -> np.ndarray:
        """The rows of the batch that this micro-batch holds."""
        numbers = self._examples.numbers[self._origins[self._origins >= 0]]
        return np.unique(numbers // self._examples.per_row)

    @cached_property
    def _slots(self) -> Tensor:
        """For each label, its example's index in a flattened `[rows, examples in a row]`."""
        per_row = self._examples.per_row
        row, member = np.divmod(self._examples.numbers[self._origins], per_row)
        slots = np.searchsorted(self._rows, row) * per_row + member
        return self._examples.put(np.where(self._origins >= 0, slots, 0))

    def _on_device(self, per_example: np.ndarray) -> Tensor:
        padded = np.zeros((len(self.labels), self._examples.per_row), np.float32)
        padded[: len(self._rows)] = per_example.reshape(-1, padded.shape[1])[self._rows]
        return self._examples.put(padded)
