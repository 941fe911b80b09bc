"""Find a tokenizer's files, and read them as Transformers does."""

import logging
import re
from pathlib import Path
from typing import Any

import tokenizers

from titanlite import hub
from titanlite.data.tokenizers import classes, convert
from titanlite.data.tokenizers.tokenizer import SENTENCEPIECE_FILE, Tokenizer
from titanlite.errors import JobError
from titanlite.files import read_json

log = logging.getLogger(__name__)

# The files that can hold a vocabulary, in order of preference.
_VOCABULARIES = [
    *("tokenizer.json", SENTENCEPIECE_FILE, "vocab.json", "tiktoken.model", "qwen.tiktoken"),
    "original/tokenizer.model",
]
_TEMPLATE, _TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", _TEMPLATE, _TOOL_TEMPLATE]
_COMPANIONS = [*_SETTINGS, "added_tokens.json", "config.json", "generation_config.json"]
# llama.cpp needs the SentencePiece file even beside tokenizer.json, so the export passes it on.
_FETCHED_WITH = {"tokenizer.json": [SENTENCEPIECE_FILE], "vocab.json": ["merges.txt"]}
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_USUAL_STOPS = [convert.END, convert.END_OF_TEXT, "</s>", "<eos>", "[EOS]"]
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")


def load_tokenizer(name: str, revision: str | None = None) -> Tokenizer:
    """From `bytes`, a Hub id, a folder, or a tokenizer.json, tiktoken or SentencePiece file."""
    if name == "bytes":
        named = {"bos_token": convert.BEGIN, "eos_token": convert.END}
        return Tokenizer(convert.from_bytes(), named, adds_bos=True)
    file = _vocabulary_file(name, revision)
    try:
        return _read_tokenizer(file)
    except JobError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise JobError(
            f"{file} cannot be read as a tokenizer.json, tiktoken or SentencePiece file, with the "
            f"settings beside it: {error}"
        ) from error


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def chat_template_in(folder: Path) -> str | None:
    return _one_template(_read_settings(folder))


def load_chat_template(name: str) -> str:
    """The template in a Jinja or JSON file, in a folder, or of a Hub model."""
    path = Path(name).expanduser()
    if path.is_file():
        template = _one_template(read_json(path)) if path.suffix == ".json" else _read_text(path)
    elif path.suffix in (".jinja", ".j2", ".json"):
        raise JobError(f"data.chat_template: the file {name} does not exist.")
    else:
        template = chat_template_in(hub.model_folder(name, None, _SETTINGS)[0])
    if template:
        return template
    raise JobError(f"data.chat_template: {name} holds no chat template. Name an instruct model.")


def _vocabulary_file(name: str, revision: str | None) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix in (".json", ".model") and not path.exists():
        raise JobError(f"The tokenizer file {name} does not exist. Check model.hf_assets_path.")
    for candidate in _VOCABULARIES:
        files = [candidate, *_FETCHED_WITH.get(candidate, []), *_COMPANIONS]
        folder, _ = hub.model_folder(name, revision, files)
        if (folder / candidate).is_file():
            return folder / candidate
    raise JobError(
        f"{name} holds no tokenizer.json, tokenizer.model or vocab.json. Name a tokenizer in "
        "model.hf_assets_path."
    )


def _read_tokenizer(file: Path) -> Tokenizer:
    # The other files in a folder belong to its tokenizer, not to any file that happens to be there.
    folder = file.parent if file.name in _VOCABULARIES else None
    settings = _read_settings(folder) if folder else {}
    model_config = _json_if_any(folder / "config.json") if folder else {}
    listed = _listed_tokens(settings, folder) if folder else {}

    backend, named = _read_vocabulary(file, listed)
    kind = classes.class_name(settings, model_config)
    classes.apply_class(kind, backend, settings)
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None

    roles = classes.default_tokens(kind, backend) | named | settings
    named = {role: _content(roles[role]) for role in _ROLES if roles.get(role)}
    backend.add_tokens([listed[number] for number in sorted(listed)])
    if "eos_token" not in named:
        named["eos_token"] = _stop_token(backend, file, folder)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = [*named.values(), *_extra_special_tokens(settings)]
    backend.add_special_tokens([token for token in special if token not in added])

    if file.suffix == ".json" and file.name != "vocab.json":
        # What the post-processor puts first is the BOS, whatever the settings say.
        framed = backend.encode("a")
        adds_bos = framed.special_tokens_mask[:1] == [1]
        named |= {"bos_token": framed.tokens[0]} if adds_bos else {}
    else:
        adds_bos = "bos_token" in named and settings.get("add_bos_token", file.suffix != ".json")
    backend.post_processor = None
    original = folder / SENTENCEPIECE_FILE if folder else file
    return Tokenizer(backend, named, adds_bos, _one_template(settings), _sentencepiece(original))


def _read_vocabulary(
    file: Path, listed: dict[int, tokenizers.AddedToken]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and the tokens to which the file itself gives a role."""
    if file.name == "vocab.json":
        return convert.from_merges(file, file.with_name("merges.txt")), {}
    # Llama 2 and Llama 3 both call their file tokenizer.model, so only the content tells.
    if content := _sentencepiece(file):
        return convert.from_sentencepiece(content)
    if _TIKTOKEN_LINE.match(content := file.read_bytes()):
        return convert.from_tiktoken(file, {n: token.content for n, token in listed.items()})
    return tokenizers.Tokenizer.from_str(content.decode("utf-8-sig")), {}


def _sentencepiece(file: Path) -> bytes | None:
    """The file's content if it is a SentencePiece model: a protobuf that starts with a piece."""
    content = file.read_bytes() if file.is_file() else b""
    return content if re.match(rb"\n[^{]\n", content) and file.suffix != ".json" else None


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise JobError(f"{file} cannot be read as UTF-8 text: {error}") from error


def _json_if_any(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = _json_if_any(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # In this older layout, the second file wins.
        settings |= _json_if_any(folder / "special_tokens_map.json")
    files = {"default": folder / _TEMPLATE, "tool_use": folder / _TOOL_TEMPLATE}
    if files["default"].is_file():
        settings["chat_template"] = {k: _read_text(f) for k, f in files.items() if f.is_file()}
    return settings


def _one_template(settings: dict[str, Any]) -> str | None:
    """Some models have a second template for conversations with tools. Join the two into one."""
    templates = settings.get("chat_template")
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"].removesuffix("\n") for entry in templates}
    if not isinstance(templates, dict):
        return templates
    if not {"default", "tool_use"} <= templates.keys():
        return templates.get("default")
    with_tools, without = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"


def _content(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def _extra_special_tokens(settings: dict[str, Any]) -> list[str]:
    tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    return [_content(token) for token in (tokens.values() if isinstance(tokens, dict) else tokens)]


def _listed_tokens(settings: dict[str, Any], folder: Path) -> dict[int, tokenizers.AddedToken]:
    """The added tokens that the settings list, by id."""
    if (listed := settings.get("added_tokens_decoder")) is not None:
        return {int(number): tokenizers.AddedToken(**token) for number, token in listed.items()}
    special = _extra_special_tokens(settings)
    special += [_content(settings[role]) for role in _ROLES if settings.get(role)]
    return {
        number: tokenizers.AddedToken(text, special=text in special)
        for text, number in _json_if_any(folder / "added_tokens.json").items()
    }


def _stop_token(backend: tokenizers.Tokenizer, file: Path, folder: Path | None) -> str:
    """The stop token of a tokenizer whose own settings name none."""
    for config in (folder / "config.json", folder / "generation_config.json") if folder else ():
        ids = _json_if_any(config).get("eos_token_id")
        for number in ids if isinstance(ids, list) else [ids]:
            if number is not None and (token := backend.id_to_token(number)):
                return token
    usual = [token for token in _USUAL_STOPS if backend.token_to_id(token) is not None]
    if len(usual) != 1:
        raise JobError(
            f"{file} names no stop token. Put it in a folder under its usual name (tokenizer.json "
            'or tokenizer.model), beside a tokenizer_config.json with {"eos_token": "..."}.'
        )
    log.warning("%s names no stop token; documents end with %s, the only one it has.", file, *usual)
    return usual[0]
