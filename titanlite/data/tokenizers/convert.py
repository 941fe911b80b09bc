"""Other tokenizer formats, each rebuilt as a `tokenizers.Tokenizer` that gives the same ids."""

import hashlib
from pathlib import Path
from typing import Any

from tiktoken.load import load_tiktoken_bpe
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from titanlite.errors import JobError

BEGIN, END = "<|begin_of_text|>", "<|end_of_text|>"  # Llama 3's.
END_OF_TEXT = "<|endoftext|>"  # GPT-2's and Qwen's.
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # How SentencePiece writes a space.

# The patterns that split text into words. Llama 3 groups up to three digits, and Qwen none.
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")

# A tiktoken file holds neither its pattern nor its special tokens. The published vocabularies that
# do not use Llama 3's are recognized by their number of tokens.
_QWEN_SIZE = 151_643
_QWEN_SPECIAL = [END_OF_TEXT, "<|im_start|>", "<|im_end|>"]
_OTHER_PATTERNS = {
    50_256: "r50k_base",
    50_280: "p50k_base",
    163_584: "Kimi",
    199_998: "o200k_base",
    200_000: "Llama 4",
}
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
    """One token for each byte, whose id is the byte's value, followed by BOS and the stop token."""
    return _byte_level({bytes([byte]): byte for byte in range(256)}, [BEGIN, END], LLAMA3_WORDS)


def from_merges(vocab: Path, merges: Path) -> Tokenizer:
    """From GPT-2's pair of files, `vocab.json` and `merges.txt`."""
    tokenizer = Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def from_tiktoken(file: Path, listed: dict[int, str]) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer and its named tokens. `listed` has its settings' special tokens, by id."""
    # tiktoken caches a file by its path. Given the hash, it notices when the file has changed.
    ranks = load_tiktoken_bpe(str(file), hashlib.sha256(file.read_bytes()).hexdigest())
    if other := _OTHER_PATTERNS.get(len(ranks)):
        raise JobError(
            f"{file} has the size of {other}'s vocabulary, and a tiktoken file does not say how to "
            "split words for it. Name that tokenizer's tokenizer.json in model.hf_assets_path."
        )
    qwen = len(ranks) == _QWEN_SIZE
    ids = range(len(ranks), max(listed, default=0) + 1)
    special = [listed.get(number, f"<|reserved_token_{number}|>") for number in ids]
    special = special or (_QWEN_SPECIAL if qwen else _LLAMA3_SPECIAL)
    tokenizer = _byte_level(ranks, special, QWEN_WORDS if qwen else LLAMA3_WORDS)
    if qwen:
        tokenizer.normalizer = normalizers.NFC()
    named = {"eos_token": END_OF_TEXT} if qwen else {"bos_token": BEGIN, "eos_token": END}
    return tokenizer, {role: token for role, token in named.items() if token in special}


def word_splitter(pattern: str, prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([words, as_bytes])


def _byte_level(ranks: dict[bytes, int], special: list[str], pattern: str) -> Tokenizer:
    vocab = {token.decode("latin-1").translate(_PRINTABLE): rank for token, rank in ranks.items()}
    tokenizer = Tokenizer(models.BPE(vocab, _merges(vocab), ignore_merges=True))
    tokenizer.pre_tokenizer = word_splitter(pattern)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


def _merges(ranks: dict[str, Any]) -> list[tuple[str, str]]:
    """BPE merges for a ranked vocabulary: every way to cut each token into two others.

    tiktoken and SentencePiece join the two neighbours that make the lowest-ranked token, whichever
    way it is cut. So `abc` gives both `(a, bc)` and `(ab, c)`, if those parts are tokens.
    """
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
        # Without rounding, a score's last digit would change when it is saved as JSON and read.
        scored = [(piece.piece, round(piece.score, 9)) for piece in proto.pieces]
        tokenizer = Tokenizer(models.Unigram(scored, spec.unk_id, spec.byte_fallback))
    else:
        ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == kinds.NORMAL}
        vocab = {piece: number for number, piece in enumerate(pieces)}
        unknown = {"unk_token": pieces[spec.unk_id], "byte_fallback": spec.byte_fallback}
        tokenizer = Tokenizer(models.BPE(vocab, _merges(ranks), fuse_unk=True, **unknown))

    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    tokenizer.decoder = sentencepiece_decoder(proto.normalizer_spec.add_dummy_prefix)
    tokenizer.add_tokens(
        [
            AddedToken(piece.piece, normalized=False, special=piece.type != kinds.USER_DEFINED)
            for piece in proto.pieces
            if piece.type in (kinds.CONTROL, kinds.UNKNOWN, kinds.USER_DEFINED)
        ]
    )
    return tokenizer, {name: pieces[number] for name, number in named.items() if number >= 0}


def sentencepiece_decoder(strips_prefix: bool) -> decoders.Decoder:
    """`strips_prefix` removes the space that encoding puts before the first word."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=int(strips_prefix))])


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
