"""Lays examples out so that the tokens that they start with in common are computed once.

Attention is causal, so a shared start has the same activations in every example that has it. The
examples are sorted and written as a tree, depth first, and each adds only what the one before it
lacks. For `a b c`, `a b d` and `a e`:

    tokens      a  b  c  d  e
    positions   0  1  2  2  1    the depth in the tree
    ends        5  4  3  4  5    where the token's subtree ends

Token `q` attends to token `k` when `k <= q < ends[k]`. So `d` sees `a` and `b`, but not `c`.
Examples that are packed one after another follow the same rule, with no branches.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from titanlite.data.batch import IGNORE, PADDING, Batch
from titanlite.data.packing import PackedSequence

# A branch needs an attention mask, which is slower than plain causal attention. So a prefix is
# shared only if it is at least this fraction of the example. A lone BOS token is not.
LEAST_FRACTION = 1 / 32
SAMPLE_TOKENS = 32_768


class Layout(NamedTuple):
    """One micro-batch, on the host."""

    input_ids: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    scored: np.ndarray
    """For each trained label, the index of its token here. A shared token can have several."""
    origins: np.ndarray
    """For each trained label, its index in the flattened arrays of the `Batch`."""
    real: np.ndarray
    """Which tokens are not padding."""


class _Span(NamedTuple):
    """Tokens of the flattened batch that attend to each other: usually one example."""

    start: int
    tokens: np.ndarray
    shared: int = 0
    """How many of its first tokens the span before it in the layout has too."""


def packed(batch: Batch, size: int, keep_padding: bool) -> list[Layout]:
    """Micro-batches of `size` sequences each, as they were packed."""
    layouts, seq_len = [], batch.input_ids.shape[1]
    for start in range(0, len(batch.input_ids), size):
        part = slice(start, start + size)
        real = batch.examples[part].ravel() != PADDING
        kept = np.arange(len(real)) if keep_padding else np.flatnonzero(real)
        input_ids, labels, positions = (
            array[part].ravel()[kept] for array in (batch.input_ids, batch.labels, batch.positions)
        )
        scored = np.flatnonzero(labels != IGNORE)
        origins = start * seq_len + kept[scored]
        ends = packed_ends(positions)
        layouts.append(Layout(input_ids, positions, ends, scored, origins, real[kept]))
    return layouts


def packed_ends(positions: np.ndarray) -> np.ndarray:
    """`Layout.ends` for examples that follow each other and share nothing."""
    bounds = np.append(np.flatnonzero(positions == 0), len(positions))
    return np.repeat(bounds[1:], np.diff(bounds))


def shared(batch: Batch, capacity: int) -> list[Layout] | None:
    """Micro-batches of at most `capacity` tokens and labels. None if nothing is in common."""
    trained = batch.labels.ravel() != IGNORE
    groups = sorted(_groups(batch), key=lambda group: group[0].tokens.tobytes())
    filled: list[list[_Span]] = [[]]
    tokens = labels = 0
    for group in groups:
        placed = list(_after(filled[-1][-1:], group))
        more_labels = sum(int(trained[s.start : s.start + len(s.tokens)].sum()) for s in group)
        if max(tokens + _new_tokens(placed), labels + more_labels) > capacity:
            filled.append([])
            placed, tokens, labels = list(_after([], group)), 0, 0
        filled[-1] += placed
        tokens, labels = tokens + _new_tokens(placed), labels + more_labels
    if not any(span.shared for spans in filled for span in spans):
        return None
    return [_tree(spans, trained) for spans in filled]


class Sharing(NamedTuple):
    """What shared prefixes would leave of some data, as fractions of its tokens."""

    distinct: float = 1.0
    """The tokens that are left to compute."""
    trained: float = 1.0

    @property
    def with_fixed_shapes(self) -> float:
        """The micro-batches that are left. Each has room for only as many labels as tokens."""
        return max(self.distinct, self.trained)


def estimate_sharing(sequences: Iterable[PackedSequence], isolated: bool) -> Sharing:
    """Judged by the first of `sequences`. If examples are not `isolated`, each is one span."""
    spans, total, trained = [], 0, 0
    for sequence in sequences:
        cuts = np.flatnonzero((sequence.positions == 0) & isolated)[1:]
        spans += [_Span(0, tokens) for tokens in np.split(sequence.input_ids, cuts)]
        total += len(sequence.input_ids)
        trained += int((sequence.labels != IGNORE).sum())
        if total >= SAMPLE_TOKENS:
            break
    spans.sort(key=lambda span: span.tokens.tobytes())
    return Sharing(_new_tokens(_after([], spans)) / total, trained / total) if total else Sharing()


def _groups(batch: Batch) -> Iterator[list[_Span]]:
    """The spans, in the groups that must stay in one micro-batch."""
    input_ids, real = batch.input_ids.ravel(), batch.examples.ravel() != PADDING
    bounds = [*np.flatnonzero(batch.positions.ravel() == 0).tolist(), len(input_ids)]
    spans = (_Span(start, input_ids[start:stop]) for start, stop in pairwise(bounds) if real[start])
    if batch.groups is None:
        return ([span] for span in spans)
    seq_len, numbers = batch.input_ids.shape[1], batch.groups.ravel()
    by_group = groupby(spans, lambda span: (span.start // seq_len, numbers[span.start]))
    return (list(group) for _, group in by_group)


def _after(before: list[_Span], spans: Iterable[_Span]) -> Iterator[_Span]:
    """`spans`, each with the length of the start that it shares with the span before it."""
    previous = before[-1].tokens if before else np.zeros(0, np.int64)
    for span in spans:
        length = min(len(previous), len(span.tokens))
        differing = np.flatnonzero(previous[:length] != span.tokens[:length])
        common = int(differing[0]) if len(differing) else length
        yield span._replace(shared=common if common >= LEAST_FRACTION * len(span.tokens) else 0)
        previous = span.tokens


def _new_tokens(spans: Iterable[_Span]) -> int:
    return sum(len(span.tokens) - span.shared for span in spans)


def _tree(spans: list[_Span], trained: np.ndarray) -> Layout:
    total = _new_tokens(spans)
    input_ids, positions, ends = (np.empty(total, np.int64) for _ in range(3))
    path = np.empty(max(len(span.tokens) for span in spans), np.int64)  # From the root down.
    scored, origins, at = [], [], 0
    for start, tokens, common in spans:
        length, stop = len(tokens), at + len(tokens) - common
        input_ids[at:stop], positions[at:stop] = tokens[common:], np.arange(common, length)
        path[common:length] = np.arange(at, stop)
        ends[path[:length]] = at = stop
        labelled = np.flatnonzero(trained[start : start + length])
        scored.append(path[labelled])
        origins.append(start + labelled)
    labels = np.concatenate(scored), np.concatenate(origins)
    return Layout(input_ids, positions, ends, *labels, np.ones(total, bool))
