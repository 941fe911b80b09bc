"""`Tokenizer` turns text into ids in bounded memory, and saves itself for Transformers."""

import hashlib
import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from titanlite.data.tokenizers.convert import SPACE

Span = tuple[int, int]

SENTENCEPIECE_FILE = "tokenizer.model"

# `tokenizers` needs about a hundred bytes of memory for each character that it is given, so long
# texts are tokenized in pieces, and the pieces in batches.
PIECE_CHARS = 1 << 17
BATCH_CHARS = 1 << 21
_CONTEXT_CHARS = 256
_WORD_END = re.compile(r"(?<=\S)\s")


class _Piece(NamedTuple):
    """The characters from `start` to `stop` of one text.

    A piece overlaps the one before it, so that its own tokens come out as they would in the whole
    text. The `context` tokens of that overlap are dropped.
    """

    text: int
    """The text's index in the batch."""
    start: int
    stop: int
    context: int


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    """Set up to add no special tokens, and neither to pad nor to truncate."""
    named: dict[str, str]
    """The tokens with a role, such as `eos_token`. Chat templates see them as variables."""
    adds_bos: bool
    """Whether a document starts with `bos_token`. Many tokenizers name one and never add it."""
    chat_template: str | None = None
    sentencepiece: bytes | None = field(default=None, repr=False)
    """The SentencePiece model that came with it. It is only passed on to the export."""

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def bos_id(self) -> int | None:
        name = self.named.get("bos_token")
        return self.backend.token_to_id(name) if name else None

    @cached_property
    def eos_id(self) -> int:
        return self.added[self.named["eos_token"]]

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are matched whole before the text is split, such as `<|im_end|>`."""
        added = self.backend.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items()}

    @cached_property
    def fingerprint(self) -> str:
        state = self.backend.to_str() + json.dumps([self.named, self.adds_bos], sort_keys=True)
        return hashlib.sha256(state.encode()).hexdigest()

    def with_special_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """A copy that matches each of `tokens` whole. Those that it lacks get the next free ids."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens([token for token in tokens if token not in self.added])
        return replace(self, backend=backend)

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text).ids

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text, special tokens included."""
        return self.backend.decode(list(map(int, ids)), skip_special_tokens=False)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The int32 ids of each text, with no BOS or stop token added."""
        parts: list[list[np.ndarray]] = [[] for _ in texts]
        for piece, encoding in self._encodings(texts, offsets=False):
            parts[piece.text].append(_ids(encoding)[piece.context :])
        return [_joined(ids) for ids in parts]

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each text, and which of them overlap its spans of characters."""
        parts: list[list[np.ndarray]] = [[] for _ in texts]
        masks: list[list[np.ndarray]] = [[] for _ in texts]
        for piece, encoding in self._encodings(texts, offsets=True):
            inside = np.zeros(len(encoding), bool)
            for start, stop in spans[piece.text]:
                inside[_overlapping(encoding, start - piece.start, stop - piece.start)] = True
            parts[piece.text].append(_ids(encoding)[piece.context :])
            masks[piece.text].append(inside[piece.context :])
        return [(_joined(ids), _joined(mask)) for ids, mask in zip(parts, masks, strict=True)]

    def _encodings(
        self, texts: Sequence[str], offsets: bool
    ) -> Iterator[tuple[_Piece, tokenizers.Encoding]]:
        encode = self.backend.encode_batch if offsets else self.backend.encode_batch_fast
        batches: list[list[_Piece]] = [[]]
        chars = 0
        for number, text in enumerate(texts):
            for piece in self._pieces(number, text):
                if chars > BATCH_CHARS:
                    batches.append([])
                    chars = 0
                batches[-1].append(piece)
                chars += piece.stop - piece.start
        for batch in batches:
            strings = [texts[piece.text][piece.start : piece.stop] for piece in batch]
            yield from zip(batch, encode(strings), strict=True)

    def _pieces(self, number: int, text: str) -> Iterator[_Piece]:
        """Cut a long text into pieces, at places where cutting changes no token.

        To test a place, the characters before it are tokenized alone, and again with those after
        it. The cut is safe if the second list of ids starts with the first.
        """
        start, context, cut = 0, 0, PIECE_CHARS
        while cut + _CONTEXT_CHARS < len(text):
            if word_end := _WORD_END.search(text, cut, cut + _CONTEXT_CHARS):
                cut = word_end.start()
            before = self.encode(text[cut - _CONTEXT_CHARS : cut])
            across = self.encode(text[cut - _CONTEXT_CHARS : cut + _CONTEXT_CHARS])
            if across[: len(before)] == before:
                yield _Piece(number, start, cut, context)
                start, context, cut = cut - _CONTEXT_CHARS, len(before), cut + PIECE_CHARS
            else:
                cut += _CONTEXT_CHARS + 1
        yield _Piece(number, start, len(text), context)

    def save(self, folder: Path, chat_template: str | None = None) -> None:
        """Write a Hugging Face tokenizer, with `chat_template` in place of its own."""
        folder.mkdir(parents=True, exist_ok=True)
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        if self.adds_bos:
            bos = self.named["bos_token"]
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                f"{bos} $A", f"{bos} $A {bos}:1 $B:1", [(bos, self.bos_id)]
            )
        config: dict[str, Any] = {
            # A model's own class would apply its own rules. This one follows tokenizer.json.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **self.named,
        }
        if self.sentencepiece:
            # llama.cpp builds its vocabulary from this file and these settings. From
            # tokenizer.json it would lack the pieces' scores, and split words differently.
            (folder / SENTENCEPIECE_FILE).write_bytes(self.sentencepiece)
            added = sorted(backend.get_added_tokens_decoder().items())
            config["added_tokens_decoder"] = {n: token.__getstate__() for n, token in added}
            config["add_bos_token"] = self.adds_bos
            config["add_prefix_space"] = self.backend.encode("a").tokens[0].startswith(SPACE)
        files = {
            "tokenizer.json": backend.to_str(),
            "tokenizer_config.json": json.dumps(config, indent=2),
            "chat_template.jinja": chat_template or self.chat_template,
        }
        for name, content in files.items():
            if content:
                (folder / name).write_text(content, encoding="utf-8")


def _ids(encoding: tokenizers.Encoding) -> np.ndarray:
    return np.frombuffer(array("I", encoding.ids), np.int32)  # Twice as fast as `np.array`.


def _overlapping(encoding: tokenizers.Encoding, start: int, stop: int) -> slice:
    """The tokens that overlap a span of characters."""
    # Bisecting reads only a few offsets. Listing them all takes as long as tokenizing did.
    tokens = range(len(encoding))
    chars: Callable[[int], Any] = encoding.token_to_chars
    first = bisect_right(tokens, start, key=lambda token: chars(token)[1])
    return slice(first, bisect_left(tokens, stop, lo=first, key=lambda token: chars(token)[0]))


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
