"""Bytes, tiktoken and SentencePiece, each rebuilt as a `tokenizers.Tokenizer` with the same ids."""

import hashlib
from pathlib import Path
from typing import Any

from tiktoken.load import load_tiktoken_bpe
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

BEGIN, END = "<|begin_of_text|>", "<|end_of_text|>"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # How SentencePiece writes a space.

# A tiktoken file holds only ranks. Llama 3's word pattern and special tokens go with it.
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED = [f"<|reserved_special_token_{number}|>" for number in range(248)]
_LLAMA3_SPECIAL = [
    *(BEGIN, END, *_RESERVED[:2], "<|finetune_right_pad_id|>", _RESERVED[2]),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>", "<|python_tag|>"),
    *_RESERVED[3:],
]

# A byte-level vocabulary writes the bytes that do not print as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_PRINTABLE = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


def from_bytes() -> Tokenizer:
    """A token for each byte, with the byte's value as its id; then BOS and the stop token."""
    return _byte_level({bytes([byte]): byte for byte in range(256)}, [BEGIN, END])


def from_tiktoken(file: Path) -> Tokenizer:
    # tiktoken caches a file by its path. Given the hash, it notices when the file has changed.
    ranks = load_tiktoken_bpe(str(file), hashlib.sha256(file.read_bytes()).hexdigest())
    return _byte_level(ranks, _LLAMA3_SPECIAL)


def _byte_level(ranks: dict[bytes, int], special: list[str]) -> Tokenizer:
    vocab = {token.decode("latin-1").translate(_PRINTABLE): rank for token, rank in ranks.items()}
    tokenizer = Tokenizer(models.BPE(vocab, _merges(vocab), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


def _merges(ranks: dict[str, Any]) -> list[tuple[str, str]]:
    """Both libraries join the neighbours whose join ranks lowest, however it is split."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]


def from_sentencepiece(content: bytes) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its named tokens as `tokenizer_config.json` would give them."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(content)
    spec, kinds = proto.trainer_spec, ModelProto.SentencePiece
    if spec.model_type not in (spec.UNIGRAM, spec.BPE) or spec.treat_whitespace_as_suffix:
        raise ValueError("only unigram and BPE models with spaces before words are supported")
    pieces = [piece.piece for piece in proto.pieces]
    named = {"bos_token": spec.bos_id, "eos_token": spec.eos_id, "unk_token": spec.unk_id}
    if spec.model_type == spec.UNIGRAM:
        # Rounded, or a score would change in its last digit on the way through JSON.
        scored = [(piece.piece, round(piece.score, 9)) for piece in proto.pieces]
        tokenizer = Tokenizer(models.Unigram(scored, spec.unk_id, spec.byte_fallback))
    else:
        ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == kinds.NORMAL}
        vocab = {piece: number for number, piece in enumerate(pieces)}
        unknown = {"unk_token": pieces[spec.unk_id], "byte_fallback": spec.byte_fallback}
        tokenizer = Tokenizer(models.BPE(vocab, _merges(ranks), fuse_unk=True, **unknown))

    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    prefix = decoders.Strip(" ", left=int(proto.normalizer_spec.add_dummy_prefix))
    tokenizer.decoder = decoders.Sequence([*decoding, prefix])
    tokenizer.add_tokens(
        [
            AddedToken(piece.piece, normalized=False, special=piece.type != kinds.USER_DEFINED)
            for piece in proto.pieces
            if piece.type in (kinds.CONTROL, kinds.UNKNOWN, kinds.USER_DEFINED)
        ]
    )
    return tokenizer, {name: pieces[number] for name, number in named.items() if number >= 0}


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
