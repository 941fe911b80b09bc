"""Which set of a mix each row comes from: evenly spread, and known at once for any row."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Mix:
    weights: Sequence[float]
    """Each set's share of the rows, relative to the others."""

    @cached_property
    def shares(self) -> list[float]:
        """Each set's share of the sequences that the sets before it have not taken."""
        return [weight / sum(self.weights[part:]) for part, weight in enumerate(self.weights)]

    def splits(self, rows: int) -> Iterator[int]:
        for share in self.shares:
            taken = int(rows * share + 0.5)
            yield taken
            rows -= taken

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` rows each set gives. One more row raises just one."""
        return list(self.splits(rows))

    def part(self, row: int) -> int:
        steps = zip(self.splits(row), self.splits(row + 1), strict=True)
        return next(part for part, (before, after) in enumerate(steps) if after > before)

    def rows_to_see(self, sizes: Sequence[int]) -> int:
        """The fewest rows after which every set has given all of its own."""

        def seen(rows: int) -> bool:
            return all(count >= size for count, size in zip(self.counts(rows), sizes, strict=True))

        return bisect.bisect_left(range(2**53), True, key=seen)
