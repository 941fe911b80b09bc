"""The schema as a flat table of dotted keys, for overrides, messages and help."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from titanlite.config.schema import Job, MixPart, Section

MIX = "data.mix"
NEAR = 0.8  # The share of their letters that two names must have in common, by difflib's measure.
WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}

# Other trainers' names for our keys, where the spelling is too different to find a match.
ALIASES = {
    "batch_size": "training.global_batch_size",
    "early_stopping_patience": "validation.patience",
    "gamma": "objective.simpo_gamma",
    "gradient_accumulation_steps": "training.global_batch_size",
    "gradient_checkpointing": "activation_checkpoint.mode",
    "learning_rate": "optimizer.lr",
    "max_length": "training.seq_len",
    "max_seq_length": "training.seq_len",
    "model": "model.pretrained",
    "output_dir": "job.dump_folder",
    "r": "lora.rank",
    "target_modules": "lora.targets",
    "tokenizer": "model.hf_assets_path",
    "tokenizer_path": "model.hf_assets_path",
}


@dataclass(frozen=True)
class Key:
    type: Any
    """The type without `None` and bounds, or `Any` in a free-form table such as `model.config`."""
    default: Any = None
    description: str = ""

    @property
    def kind(self) -> Any:
        return get_origin(self.type) or self.type

    @property
    def item(self) -> "Key":
        """For a list, the type of its items."""
        return Key(_bare(get_args(self.type)[0]))

    @property
    def takes(self) -> str:
        """The type in words, for messages."""
        if self.kind is Literal:
            return " or ".join(map(shown, get_args(self.type)))
        if self.kind is list:
            return "a list of " + ("tables" if self.item.type is MixPart else self.item.takes)
        return WORDS.get(self.kind, "a table")


def _bare(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType, Annotated):
        return _bare(next(part for part in get_args(annotation) if part is not NoneType))
    return annotation


def _keys_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Key]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _keys_of(type(field.default), f"{prefix}{name}.")
        else:
            default = None if field.is_required() else field.default
            description = " ".join((field.description or "").split())
            yield prefix + name, Key(_bare(field.annotation), default, description)


KEYS = dict(_keys_of(Job))
MIX_KEYS = dict(_keys_of(MixPart))
_FREE_TABLES = tuple(f"{name}." for name, key in KEYS.items() if key.kind is dict)


def find_key(name: str) -> Key | None:
    """The key of this name, if any. A mix's sets are numbered, as in `data.mix.0.weight`."""
    if part := re.fullmatch(r"data\.mix\.[0-9]{1,9}\.(\w+)", name):
        return MIX_KEYS.get(part[1])
    return Key(Any) if name.startswith(_FREE_TABLES) else KEYS.get(name)


def is_section(name: str) -> bool:
    return any(key.startswith(name + ".") for key in KEYS)


def keys_in(section: str) -> list[str]:
    """The last parts of the keys that stand directly in a section."""
    if re.fullmatch(r"data\.mix\.[0-9]+", section):
        return list(MIX_KEYS)
    return [key.rpartition(".")[2] for key in KEYS if key.rpartition(".")[0] == section]


def nearest_key(name: str) -> str | None:
    """The key that `name` is a misspelling of or another name for, or None if no key is near."""
    section, _, last = name[:200].lower().rpartition(".")
    if close := difflib.get_close_matches(last, keys_in(section), n=1, cutoff=NEAR):
        return f"{section}.{close[0]}"
    if last in ALIASES:
        return ALIASES[last]
    # The section is missing or wrong. A word that several sections share, such as `enable`, says
    # nothing about which was meant, unless the section's own name is misspelt or left out.
    endings = {key: key.rpartition(".")[2] for key in KEYS}
    close = difflib.get_close_matches(last, set(endings.values()), n=1, cutoff=NEAR)
    keys = [key for key, ending in endings.items() if ending in close]
    if len(keys) > 1 and is_section(section):
        return None
    return next(iter(difflib.get_close_matches(f"{section}.{last}", keys, n=1, cutoff=0)), None)


def shown(value: Any) -> str:
    """A value, spelled about as it would be in a job file."""
    return json.dumps(value, ensure_ascii=False, default=str)
