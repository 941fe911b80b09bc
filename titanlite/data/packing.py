"""Packing examples into sequences of `seq_len` tokens.

What is packed is a *piece*: an example, a group, or up to `seq_len` tokens of a longer document.
Pieces are packed one *window* at a time, so that time and memory do not grow with the data set.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from titanlite.config.schema import DataFormat
from titanlite.data.batch import IGNORE
from titanlite.data.tokens import Tokens

DRAWS = 4  # How many random pieces are tried before the best fit is taken.


class PackedSequence(NamedTuple):
    """The real tokens of a sequence, as in `Batch`, without the padding."""

    input_ids: np.ndarray
    labels: np.ndarray
    positions: np.ndarray
    examples: np.ndarray
    groups: np.ndarray | None = None
    values: np.ndarray | None = None


class Pieces(NamedTuple):
    """For each piece: its example's index, its first token within that example, and its length."""

    example: np.ndarray
    offset: np.ndarray
    length: np.ndarray


def piece_bounds(tokens: Tokens, seq_len: int, truncate: bool) -> np.ndarray:
    """Number the pieces: example `i` has those from `bounds[i]` up to `bounds[i + 1]`."""
    counts = -(-tokens.index["length"] // seq_len)
    counts[tokens.too_long(seq_len)] = truncate  # Cut to one piece, or left out.
    return np.concatenate([[0], np.cumsum(counts)])


def pieces_at(tokens: Tokens, bounds: np.ndarray, numbers: np.ndarray, seq_len: int) -> Pieces:
    example = np.searchsorted(bounds, numbers, side="right") - 1
    offset = (numbers - bounds[example]) * seq_len
    return Pieces(example, offset, np.minimum(tokens.index["length"][example] - offset, seq_len))


def pack_in_order(lengths: np.ndarray, seq_len: int) -> list[list[int]]:
    """The pieces of each sequence, in the order given. One that does not fit starts the next."""
    sequences: list[list[int]] = []
    room = 0
    for piece, length in enumerate(lengths.tolist()):
        if length > room:
            sequences.append([])
            room = seq_len
        sequences[-1].append(piece)
        room -= length
    return sequences


def pack_tightly(lengths: np.ndarray, seq_len: int, rng: np.random.Generator) -> list[list[int]]:
    """The pieces of each sequence, chosen to leave little room for padding.

    A sequence starts with the longest piece left, which is the hardest to place. It continues with
    random pieces while they leave useful room, and ends with those that fit best. With best fits
    alone, each sequence would hold pieces of only one length.
    """
    order = rng.permutation(len(lengths))
    draws = itertools.cycle(lengths[rng.permutation(order)].tolist())
    waiting: dict[int, list[int]] = defaultdict(list)  # The pieces of each length.
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        waiting[length].append(piece)
    sizes, typical, sequences = sorted(waiting), lengths.mean(), []
    while sizes:
        sequence: list[int] = []
        room = seq_len
        while sizes and sizes[0] <= room:
            length = sizes[bisect.bisect(sizes, room) - 1]
            for drawn in itertools.islice(draws, DRAWS if sequence and length < room else 0):
                if waiting[drawn] and (room - drawn >= typical or waiting.get(room - drawn)):
                    length = drawn
                    break
            sequence.append(waiting[length].pop())
            room -= length
            if not waiting[length]:
                del sizes[bisect.bisect_left(sizes, length)]
        sequences.append(sequence)
    return sequences


def shuffled(sequences: list[list[int]], rng: np.random.Generator) -> list[list[int]]:
    """The sequences in a random order, and the pieces of each too."""
    rank = rng.random(sum(map(len, sequences))).tolist()
    return [
        sorted(sequences[i], key=rank.__getitem__) for i in rng.permutation(len(sequences)).tolist()
    ]


def pack_window(
    tokens: Tokens, seq_len: int, format: DataFormat, rng: np.random.Generator
) -> tuple[Pieces, list[list[int]]]:
    """Pack all of `tokens` as one window."""
    bounds = piece_bounds(tokens, seq_len, format.truncate)
    pieces = pieces_at(tokens, bounds, np.arange(bounds[-1]), seq_len)
    if format.shuffle and bounds[-1]:
        return pieces, shuffled(pack_tightly(pieces.length, seq_len, rng), rng)
    return pieces, pack_in_order(pieces.length, seq_len)


def packed_sequences(tokens: Tokens, seq_len: int, format: DataFormat) -> Iterator[PackedSequence]:
    """A sample of a set, packed as training would pack it."""
    pieces, sequences = pack_window(tokens, seq_len, format, np.random.default_rng(0))
    return (packed_sequence(tokens, pieces, chosen) for chosen in sequences)


def packed_sequence(tokens: Tokens, pieces: Pieces, chosen: list[int]) -> PackedSequence:
    example, offset, length = (column[chosen] for column in pieces)
    entries, ends = tokens.index[example], np.cumsum(length)
    examples = np.repeat(np.arange(len(chosen)), length)
    positions = np.arange(ends[-1]) - (ends - length)[examples]
    input_ids = tokens.values[(entries["ids"] + offset)[examples] + positions]
    labels = tokens.values.take((entries["labels"] + offset + 1)[examples] + positions, mode="clip")
    # The last token of a piece has a label only if its document continues in another sequence.
    continues = entries["splittable"] & (offset + length < entries["length"])
    labels[ends[~continues] - 1] = IGNORE
    if not tokens.grouped:
        return PackedSequence(input_ids, labels, positions, examples)
    # So far, each group has been treated as one example.
    groups, first_lengths = examples, entries["first_length"][examples]
    positions = np.where(positions < first_lengths, positions, positions - first_lengths)
    examples = np.cumsum(positions == 0) - 1
    values = entries["value"][groups]
    return PackedSequence(input_ids, labels, positions, examples, groups, values)
