"""Which set of a mix each sequence comes from.

The sets are spread evenly, and the set for any sequence is computed directly, so a resumed run
replays nothing. Of the first `n` sequences, the first set takes its share, rounded; the second
takes its share of the rest; and so on. With weights 2, 1, 1, the first five sequences come from
the sets 0, 1, 0, 2, 0.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Mix:
    weights: Sequence[float]
    """Each set's share of the sequences, relative to the others."""

    @cached_property
    def shares(self) -> list[float]:
        """Each set's share of the sequences that the sets before it have not taken."""
        return [weight / sum(self.weights[part:]) for part, weight in enumerate(self.weights)]

    def each_count(self, sequences: int) -> Iterator[int]:
        for share in self.shares:
            taken = int(sequences * share + 0.5)
            yield taken
            sequences -= taken

    def counts(self, sequences: int) -> list[int]:
        """How many of the first `sequences` each set gives. One more raises exactly one count."""
        return list(self.each_count(sequences))

    def part(self, sequence: int) -> int:
        """The index of the set that gives this sequence."""
        steps = zip(self.each_count(sequence), self.each_count(sequence + 1), strict=True)
        return next(part for part, (before, after) in enumerate(steps) if after > before)

    def sequences_to_see_all(self, sizes: Sequence[int]) -> int:
        """The length of an epoch: the fewest sequences that include all of every set's."""

        def seen(sequences: int) -> bool:
            return all(
                count >= size for count, size in zip(self.counts(sequences), sizes, strict=True)
            )

        return bisect.bisect_left(range(2**53), True, key=seen)
