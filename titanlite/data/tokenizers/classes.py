"""What Transformers' tokenizer classes do beyond what a tokenizer's files say.

Transformers takes only the vocabulary from the files of a Llama, Qwen2 or GPT-2 tokenizer, and
splits text by rules of the class. A trained model is mostly served through Transformers, so those
are the tokens to train on.
"""

from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from titanlite.data.tokenizers import convert

_END = convert.END_OF_TEXT
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
}


def class_name(settings: dict[str, Any], model_config: dict[str, Any]) -> str:
    """The class that `AutoTokenizer` picks, given `tokenizer_config.json` and `config.json`."""
    model_type = model_config.get("model_type")
    declared = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    if model_type == "qwen2" or (model_type == "qwen3" and not declared):
        return "Qwen2Tokenizer"
    if model_type == "mistral":
        return "TokenizersBackend"  # It takes the files as they are.
    return str(declared).removesuffix("Fast")


def default_tokens(name: str, backend: tokenizers.Tokenizer) -> dict[str, str]:
    """The class's BOS, stop token and so on, for the roles that the settings leave out."""
    defaults = _DEFAULT_TOKENS.get(name, {})
    return {role: text for role, text in defaults.items() if backend.token_to_id(text) is not None}


def apply_class(name: str, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Make `backend` split and decode text as the class does."""
    prefix = settings.get("add_prefix_space")
    splitting = repr(backend.pre_tokenizer)
    if name == "GPT2Tokenizer" and "use_regex=True" in splitting:
        # A file with a word pattern of its own keeps it, or most words would get other tokens.
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
    elif name == "Qwen2Tokenizer" and "ByteLevel" in splitting:
        backend.normalizer = normalizers.NFC()
        wanted = convert.word_splitter(convert.QWEN_WORDS, bool(prefix))
        # Where only the offsets would differ, the file's own keeps the tokenizer's fingerprint.
        if splitting.replace("trim_offsets=False", "trim_offsets=True") != repr(wanted):
            backend.pre_tokenizer = wanted
        if not isinstance(backend.decoder, decoders.ByteLevel):
            backend.decoder = decoders.ByteLevel()
    elif name == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if prefix is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(convert.SPACE, scheme, split=False)
        backend.decoder = convert.sentencepiece_decoder(strips_prefix=prefix is not False)
