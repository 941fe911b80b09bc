"""Tokenize many texts at once, and label the tokens that overlap their trained spans."""

import os
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import tokenizers

from titanlite.data.batch import IGNORE
from titanlite.data.tokenizers.tokenizer import Span, Tokenizer

Labelled = tuple[np.ndarray, np.ndarray]
"""A text's token ids and labels."""


class Labeller:
    """Asking the tokenizer for each token's place in the text makes it much slower.

    A byte-level tokenizer's tokens are the text's bytes, so there the places follow from the
    lengths of the tokens. That takes a few array operations for a whole batch.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_byte_level = isinstance(tokenizer.backend.decoder, tokenizers.decoders.ByteLevel)
        self._token_bytes = np.zeros(0, np.int32)  # By id, and 0 until the token is first seen.

    def label(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[Labelled]:
        results = self._by_lengths(texts, spans) if self._is_byte_level and texts else []
        results = results or [None] * len(texts)
        rest = [number for number, result in enumerate(results) if result is None]
        encoded = self._tokenizer.encode_spans([texts[n] for n in rest], [spans[n] for n in rest])
        for number, (ids, trained) in zip(rest, encoded, strict=True):
            results[number] = ids, np.where(trained, ids, np.int32(IGNORE))
        return [result for result in results if result is not None]

    def _by_lengths(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> list[Labelled | None]:
        """None for a text that the tokenizer changes, as by normalizing its accents."""
        shared, shared_ids = self._shared_start(texts)
        own_ids = self._tokenizer.encode_batch([text[shared:] for text in texts])
        ids = np.concatenate([part for own in own_ids for part in (shared_ids, own)])
        token_bounds = np.cumsum([0, *(len(shared_ids) + len(own) for own in own_ids)])
        byte_bounds = np.concatenate([[0], np.cumsum(self._lengths(ids))])
        text_bounds = byte_bounds[token_bounds].tolist()

        edges, unchanged = [], []
        for text, own_spans, start, stop in zip(
            texts, spans, text_bounds, text_bounds[1:], strict=False
        ):
            *own_edges, end = _byte_offsets(text, own_spans, start)
            unchanged.append(end == stop)
            edges += own_edges if end == stop else []
        firsts = np.searchsorted(byte_bounds, edges[::2], "right") - 1
        stops = np.searchsorted(byte_bounds, edges[1::2], "left")
        labels = np.full_like(ids, IGNORE)
        for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True):
            labels[first:stop] = ids[first:stop]
        bounds = token_bounds.tolist()
        return [
            (ids[start:stop], labels[start:stop]) if usable else None
            for start, stop, usable in zip(bounds, bounds[1:], unchanged, strict=False)
        ]

    def _shared_start(self, texts: Sequence[str]) -> tuple[int, np.ndarray]:
        """The length and ids of a start that all texts share, such as a system message.

        It ends before an added token, where the tokenizer splits the text anyway.
        """
        common = texts[0][: shared_length(texts)] if len(texts) > 2 else ""
        cut = max((common.rfind(token) for token in self._separators), default=0)
        if cut > 0:
            encode = self._tokenizer.encode_batch
            whole, start, rest = encode([common, common[:cut], common[cut:]])
            if np.array_equal(whole, np.concatenate([start, rest])):
                return cut, start
        return 0, np.zeros(0, np.int32)

    @cached_property
    def _separators(self) -> list[str]:
        added = self._tokenizer.backend.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special and not token.single_word]

    @cached_property
    def _added(self) -> set[int]:
        return set(self._tokenizer.added.values())

    def _lengths(self, ids: np.ndarray) -> np.ndarray:
        """Each token's length in bytes. The vocabulary spells a byte as one character."""
        table = self._token_bytes
        if len(table) <= (highest := ids.max(initial=0)):
            table = self._token_bytes = np.pad(table, (0, highest + 1 - len(table)))
        for token in np.unique(ids[table[ids] == 0]).tolist():
            name = self._tokenizer.backend.id_to_token(token) or ""
            table[token] = len(name.encode() if token in self._added else name)
        return table[ids]


def shared_length(texts: Sequence[str]) -> int:
    """How many characters all of the texts start with."""
    return len(os.path.commonprefix(list(texts)))  # noqa: RUF071


def _byte_offsets(text: str, spans: Sequence[Span], start: int) -> list[int]:
    """The edges of the spans and then the end of the text, in bytes counted from `start`."""
    edges = [edge for span in spans for edge in span]
    edges.append(len(text))
    if text.isascii():
        return [start + edge for edge in edges]
    offsets, done = [], 0
    for edge in edges:
        step = len(text[min(done, edge) : max(done, edge)].encode())
        start, done = start + (step if edge >= done else -step), edge
        offsets.append(start)
    return offsets
