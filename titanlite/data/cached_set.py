"""A data set that is tokenized ahead, from which any packed sequence of any epoch can be read.

The pieces (see `packing.py`) are divided among windows, each a random sample of the whole set.
Every epoch takes the windows in a new order and packs each of them again. The cache records how
many sequences each window gave the first time, and later packings must give as many. So all epochs
are equally long, and a run can start or resume anywhere after packing a single window.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from titanlite.cache import built, entry
from titanlite.data.batch import IGNORE
from titanlite.data.examples.encoder import Encoder
from titanlite.data.examples.tally import RowTally
from titanlite.data.packing import (
    PackedSequence,
    Pieces,
    pack_in_order,
    pack_tightly,
    packed_sequence,
    piece_bounds,
    pieces_at,
    shuffled,
)
from titanlite.data.reading.sources import Source
from titanlite.data.tokens import Tokens, UsedIds, cached_tokens, read_array
from titanlite.errors import JobError
from titanlite.files import read_json
from titanlite.watch.console import progress

WINDOW_PIECES = 2**16


@dataclass(frozen=True)
class Counts:
    """What one pass over a set trains on."""

    examples: int
    tokens: int
    trained: int
    """Tokens that the model is trained to predict."""
    cut: int
    """Conversations that `data.truncate` shortened."""
    untrained: int
    """Examples without a trained token."""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def count_pass(tokens: Tokens, seq_len: int) -> Counts:
    index, cut = tokens.index, tokens.too_long(seq_len)
    lengths, trained = index["length"].astype(np.int64), index["trained"].astype(np.int64)
    lengths[cut] = seq_len
    trained[cut] = [
        np.sum(tokens.values[at + 1 : at + seq_len] != IGNORE) for at in index["labels"][cut]
    ]
    sums = lengths, trained, index["length"] > lengths, trained == 0
    return Counts(len(index), *(int(column.sum()) for column in sums))


class CachedSet:
    def __init__(
        self, source: Source, encoder: Encoder, seq_len: int, seed: int, excluded: np.ndarray
    ):
        """Examples whose hash is in the sorted array `excluded` are left out."""
        self.source, self.seq_len, self.seed = source, seq_len, seed
        self.task = encoder.task
        tokens, facts = cached_tokens(source, encoder)
        self.tokens = tokens.without(excluded)
        self.duplicates = len(tokens.index) - len(self.tokens.index)
        if not len(self.tokens.index):
            raise JobError(
                f"Every example that validation.holdout takes from {source.name} is also among "
                "the training examples, so none is left to validate on. Remove the duplicates "
                "from the data, or name a validation.dataset."
            )
        self.fingerprint: str = facts["fingerprint"]
        self.tokens_entry: str = facts["entry"]
        self.used_ids = UsedIds(**{kind: set(ids) for kind, ids in facts["used_ids"].items()})
        self.tally = RowTally(**facts["tally"])
        longest, where = facts["longest"]
        may_be_too_long = longest > seq_len and not source.format.truncate
        if may_be_too_long and (count := len(self.tokens.too_long(seq_len))):
            raise JobError(
                f"{count:,} of the {plural(len(self.tokens.index), self.task.noun)} of "
                f"{source.name} {'is' if count == 1 else 'are'} longer than training.seq_len = "
                f"{seq_len}, and only documents are split over sequences. The longest is {where}. "
                + self.task.advice_for(longest)
            )
        key = [self.tokens_entry, seq_len, seed, source.format.shuffle, WINDOW_PIECES]
        if len(excluded):
            key.append(hashlib.sha256(self.tokens.index.tobytes()).hexdigest())
        folder = built(entry("packing", key), self.write_packing)
        packing = read_json(folder / "packing.json")
        self.bounds = read_array(folder / "bounds", "<i8")
        self.counts, self.window_sequences = Counts(**packing["counts"]), np.array(packing["rows"])
        self.sequences = int(self.window_sequences.sum())
        if not self.counts.trained:
            cause = (
                f"within training.seq_len = {seq_len}. Raise it" if self.counts.cut else "at all"
            )
            raise JobError(
                f"{source.name} has no token to train on {cause}. "
                "`titanlite preview` shows the trained tokens."
            )
        self.window = lru_cache(maxsize=3)(self._window)
        self.epoch_order = lru_cache(maxsize=2)(self._epoch_order)

    @property
    def fill(self) -> float:
        """The share of the sequences' tokens that is not padding."""
        return self.counts.tokens / (self.sequences * self.seq_len)

    @property
    def span(self) -> int | None:
        """The distance between the starts of pieces in a sequence, if it is always the same."""
        if self.task.grouped:
            return None
        if self.bounds[-1] == self.sequences:  # No sequence holds more than one piece.
            return self.seq_len
        length = int(self.tokens.index["length"][0])
        if self.counts.tokens != length * self.counts.examples or self.seq_len % length:
            return None
        return length if (self.tokens.index["length"] == length).all() else None

    def write_packing(self, folder: Path) -> None:
        self.bounds = piece_bounds(self.tokens, self.seq_len, truncate=True)
        self.bounds.astype("<i8", copy=False).tofile(folder / "bounds")
        sequences = []
        with progress(f"Packing {self.source.name}", self.windows, "windows") as advance:
            for window in range(self.windows):
                sequences.append(len(self.pack(self.pieces(window), window, epoch=0)))
                advance(1)
        counts = vars(count_pass(self.tokens, self.seq_len))
        (folder / "packing.json").write_text(json.dumps({"counts": counts, "rows": sequences}))

    @property
    def windows(self) -> int:
        return -(-int(self.bounds[-1]) // WINDOW_PIECES)

    def rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def pieces(self, window: int) -> Pieces:
        if self.source.format.shuffle:
            # Each group of `windows` consecutive pieces gives one piece to every window. A random
            # rotation for each group keeps a periodic file from filling a window with one kind.
            rotations = self.rng().integers(self.windows, size=WINDOW_PIECES)
            numbers = np.arange(WINDOW_PIECES) * self.windows + (rotations + window) % self.windows
        else:
            numbers = np.arange(WINDOW_PIECES) + window * WINDOW_PIECES
        return pieces_at(self.tokens, self.bounds, numbers[numbers < self.bounds[-1]], self.seq_len)

    def pack(self, pieces: Pieces, window: int, epoch: int) -> list[list[int]]:
        if not self.source.format.shuffle:
            return pack_in_order(pieces.length, self.seq_len)
        return pack_tightly(pieces.length, self.seq_len, self.rng(epoch, window))

    def _window(self, epoch: int, window: int) -> tuple[Pieces, list[list[int]]]:
        pieces = self.pieces(window)
        sequences = self.pack(pieces, window, epoch)
        if len(sequences) != self.window_sequences[window]:
            # This packing would change the epoch's length. Reuse the first one, in a new order.
            sequences = self.pack(pieces, window, epoch=0)
        if self.source.format.shuffle:
            sequences = shuffled(sequences, self.rng(epoch, window, 0))
        return pieces, sequences

    def _epoch_order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The windows in this epoch's order, and the sequence at which each starts."""
        shuffle = self.source.format.shuffle
        order = self.rng(epoch).permutation(self.windows) if shuffle else np.arange(self.windows)
        return order, np.cumsum(self.window_sequences[order]) - self.window_sequences[order]

    def sequence(self, number: int) -> PackedSequence:
        """The sequence with this number, counted across epochs."""
        epoch, number = divmod(number, self.sequences)
        order, starts = self.epoch_order(epoch)
        place = np.searchsorted(starts, number, side="right") - 1
        pieces, sequences = self.window(epoch, int(order[place]))
        return packed_sequence(self.tokens, pieces, sequences[number - starts[place]])

    def one_pass(self) -> Iterator[PackedSequence]:
        return map(self.sequence, range(self.sequences))

    def first_hashes(self, sequences: int) -> np.ndarray:
        """The hashes of at least the examples in the first `sequences` sequences of a pass."""
        return self.tokens.index["hash"]

    def trained_hashes(self) -> np.ndarray:
        """The hash of each example, and of each conversation up to each of its answers."""

        def write(folder: Path) -> None:
            starts = np.fromiter((own for _, _, own in self.tokens.answer_ends()), "<u8")
            np.union1d(starts, self.tokens.index["hash"]).tofile(folder / "hashes")

        return read_array(built(entry("holdout", [self.tokens_entry]), write) / "hashes", "<u8")

    def summary(self) -> str:
        counts = self.counts
        notes = {
            f"cut to {self.seq_len:,} tokens": counts.cut,
            "with no trained token": counts.untrained,
            "more left out, because training has the same example": self.duplicates,
        }
        trained = "" if self.task.scores_last_token else f" ({counts.trained:,} trained)"
        line = (
            f"{self.source.name}: {plural(counts.examples, self.task.noun)}, "
            f"{counts.tokens:,} tokens{trained}, in {plural(self.sequences, 'sequence')}, "
            f"{self.fill:.1%} full"
        ) + "".join(f"; {count:,} {what}" for what, count in notes.items() if count)
        return line + self.tally.summary()
