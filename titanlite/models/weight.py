"""What is known about a parameter before it exists: its shape, its split and its initial values."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Init(NamedTuple):
    """Initial values. `uniform` draws from ±1/sqrt(input width), as PEFT does."""

    kind: Literal["constant", "normal", "uniform"]
    value: float = 0.0
    """The constant, or the standard deviation."""


ZEROS, ONES = Init("constant", 0.0), Init("constant", 1.0)


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    init: Init
    split: int | None = None
    """The dimension that tensor parallelism (TP) cuts. With None, every TP rank has a copy."""
    grain: int = 1
    """A cut falls only on a multiple of this, so that an attention head is never divided."""
    group: Literal["hidden matrix", "other"] = "other"
    """Muon updates the hidden matrices, and AdamW the others."""
    trainable: bool = True

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def copies(self, degree: int) -> int:
        """How many neighbouring TP ranks hold each part. Their gradients must be summed."""
        if self.split is None:
            return degree
        return max(1, degree // (self.shape[self.split] // self.grain))

    def part(self, rank: int, degree: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The offset and shape of one TP rank's part. Parts differ by one grain at most."""
        offset, shape = [0] * len(self.shape), list(self.shape)
        if self.split is not None:
            copies, grains = self.copies(degree), self.shape[self.split] // self.grain
            index, parts = rank // copies, degree // copies
            start, stop = index * grains // parts, (index + 1) * grains // parts
            offset[self.split], shape[self.split] = start * self.grain, (stop - start) * self.grain
        return tuple(offset), tuple(shape)
