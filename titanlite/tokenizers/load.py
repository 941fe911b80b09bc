"""Find a tokenizer's files, and read them as Transformers does."""

import logging
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from titanlite import hub
from titanlite.errors import JobError
from titanlite.files import read_json
from titanlite.tokenizers import convert
from titanlite.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "original/tokenizer.model"]
_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
_USUAL_STOPS = [convert.END, "<|endoftext|>", "</s>", "<eos>", "[EOS]"]


def load_tokenizer(name: str, revision: str | None = None) -> Tokenizer:
    """From `bytes`, a Hub id, a folder, or a tokenizer.json, tiktoken or SentencePiece file."""
    if name == "bytes":
        named = {"bos_token": convert.BEGIN, "eos_token": convert.END}
        return Tokenizer(convert.from_bytes(), named, adds_bos=True)
    file = _vocabulary_file(name, revision)
    try:
        backend, config = _read_vocabulary(file)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise JobError(
            f"{file} cannot be read as a tokenizer.json, tiktoken or SentencePiece file: {error}"
        ) from error
    # Settings in the folder belong to its tokenizer, not to any other file that lies there.
    if file.name in _VOCABULARIES:
        config |= _read_settings(file.parent)

    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    _follow_class(backend, config)
    named = _add_named_tokens(backend, config, name)
    if file.suffix == ".json":
        # What the post-processor puts first is the BOS, whatever the settings say.
        framed = backend.encode("a")
        adds_bos = framed.special_tokens_mask[:1] == [1]
        named |= {"bos_token": framed.tokens[0]} if adds_bos else {}
    else:
        adds_bos = "bos_token" in named and config.get("add_bos_token", True)
    backend.post_processor = None
    return Tokenizer(backend, named, adds_bos, _one_template(config.get("chat_template")))


def load_chat_template(name: str) -> str:
    """The template in a file of Jinja or JSON, in a folder, or of a Hub model."""
    path = Path(name).expanduser()
    if path.is_file():
        settings = _read_json(path) if path.suffix == ".json" else {"chat_template": _read(path)}
    elif path.suffix in (".jinja", ".j2", ".json"):
        raise JobError(f"data.chat_template: the file {name} does not exist.")
    else:
        settings = _read_settings(hub.model_folder(name, None, _SETTINGS)[0])
    if template := _one_template(settings.get("chat_template")):
        return template
    raise JobError(f"data.chat_template: {name} holds no chat template. Name an instruct model.")


def _vocabulary_file(name: str, revision: str | None) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix in (".json", ".model") and not path.exists():
        raise JobError(f"The tokenizer file {name} does not exist. Check model.hf_assets_path.")
    for candidate in _VOCABULARIES:
        folder, _ = hub.model_folder(name, revision, [candidate, *_SETTINGS])
        if (folder / candidate).is_file():
            return folder / candidate
    raise JobError(
        f"{name} holds no tokenizer.json or tokenizer.model. Name a tokenizer in "
        "model.hf_assets_path."
    )


def _read_vocabulary(file: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Told apart by content, because Llama 2 and Llama 3 both call theirs tokenizer.model."""
    content = file.read_bytes()
    if re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", content):
        named = {"bos_token": convert.BEGIN, "eos_token": convert.END}
        return convert.from_tiktoken(file), named
    if re.match(rb"(\xef\xbb\xbf)?\s*\{", content):
        return tokenizers.Tokenizer.from_str(content.decode("utf-8-sig")), {}
    return convert.from_sentencepiece(content)


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise JobError(f"{file} cannot be read as UTF-8 text: {error}") from error


def _read_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def _read_settings(folder: Path) -> dict[str, Any]:
    config_file, names_file, template_file = (folder / name for name in _SETTINGS)
    config = _read_json(config_file)
    if "added_tokens_decoder" not in config:  # The older form, in which the second file rules.
        config |= _read_json(names_file)
    if template_file.is_file():
        config["chat_template"] = _read(template_file)
    return config


def _one_template(template: str | list[dict[str, str]] | None) -> str | None:
    """Some models have a second template for conversations with tools."""
    if not isinstance(template, list):
        return template
    texts = {entry["name"]: entry["template"].removesuffix("\n") for entry in template}
    if not {"default", "tool_use"} <= texts.keys():
        return texts.get("default")
    branches = ["{% if tools %}\n", texts["tool_use"], "{% else %}\n", texts["default"]]
    return "".join(branches) + "{% endif %}"


def _follow_class(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """For these two classes Transformers splits text its own way, whatever the file says.

    A trained model is mostly run through Transformers, so its tokens are the ones to train on.
    """
    kind = (config.get("tokenizer_class") or "").removesuffix("Fast")
    prefix = config.get("add_prefix_space")
    # A word pattern of the file's own stays: without it most words would get other tokens.
    if kind == "GPT2Tokenizer" and "use_regex=True" in str(backend.pre_tokenizer):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
    elif kind == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if prefix is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(convert.SPACE, scheme, split=False)


def _add_named_tokens(
    backend: tokenizers.Tokenizer, config: dict[str, Any], name: str
) -> dict[str, str]:
    """Add the tokens that only the settings list, and return those that have a role."""
    named = {
        role: token["content"] if isinstance(token, dict) else token
        for role in ("bos_token", "eos_token", "unk_token", "pad_token")
        if (token := config.get(role))
    }
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens([tokenizers.AddedToken(**token) for _, token in listed])
    if "eos_token" not in named:
        usual = (token for token in _USUAL_STOPS if backend.token_to_id(token) is not None)
        named["eos_token"] = next(usual, convert.END)
        log.warning("%s names no stop token; documents end with %s.", name, named["eos_token"])
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in named.values() if token not in added])
    return named
