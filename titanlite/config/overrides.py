"""Settings on the command line: `--section.key value` and its other spellings."""

import re
from collections.abc import Sequence
from typing import Any

import tomli

from titanlite.config.files import Layer, layer_from
from titanlite.config.keys import Key, find_key, nearest_key
from titanlite.config.limits import TOO_DEEP
from titanlite.errors import JobError

OPTION = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True}
SWITCH_WORDS |= {"false": False, "no": False, "off": False, "0": False}


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate the overrides, each as one `--key=value` word, from the other arguments."""
    overrides, others, waiting = [], [], list(arguments)
    while waiting:
        word = waiting.pop(0)
        option = OPTION.fullmatch(word)
        if not option or ("." not in option[1] and option[1] != "unset"):
            others.append(word)
            continue
        if option[2] is None and waiting and not OPTION.fullmatch(waiting[0]):
            name, _ = _key_name(option[1])
            if not _is_switch(name) or not waiting[0].lower().endswith(".toml"):
                word += "=" + waiting.pop(0)
        overrides.append(word)
    return overrides, others


def refuse_leftovers(words: list[str]) -> None:
    if words and (option := OPTION.fullmatch(words[0])):
        nearest = nearest_key(option[1].replace("-", "_"))
        advice = f"The nearest key is --{nearest}." if nearest else "--help lists the options."
        raise JobError(f"No such option: --{option[1]}. {advice}")
    if words:
        raise JobError(
            f"Unexpected arguments: {' '.join(words)}. An override is --section.key value; "
            "quote a value that has spaces, and separate a list's items with commas."
        )


def read_overrides(arguments: Sequence[str]) -> Layer:
    overrides, others = split_overrides(arguments)
    refuse_leftovers(others)
    settings: dict[str, Any] = {}
    for override in overrides:
        option, equals, text = override[2:].partition("=")
        name, negated = _key_name(option)
        key = find_key(name)
        new: dict[str, Any]
        if name == "unset" and text:
            new = {_key_name(item.strip())[0]: None for item in text.split(",")}
        elif equals and negated:
            raise JobError(f"--{option} takes no value, but {text!r} follows it.")
        elif equals and name != "unset":
            new = layer_from({name: _parse(text, key) if key else text}, "command line").settings
        elif _is_switch(name) or (key is None and name != "unset"):
            new = {name: not negated}
        else:
            raise JobError(f"--{option} needs a value: {key.takes if key else 'a key'}.")
        # Settings apply in order, so a repeated key moves to the end.
        for repeated in new:
            settings.pop(repeated, None)
        settings |= new
    return Layer("command line", settings)


def _key_name(option: str) -> tuple[str, bool]:
    """The key that an option names, and whether it is a switch's `no-` form."""
    name = option.replace("-", "_")
    switch = re.sub(r"\.no_(\w+)$", r".\1", name)
    negated = switch != name and _is_switch(switch)
    return (switch if negated else name), negated


def _is_switch(name: str) -> bool:
    key = find_key(name)
    return key is not None and key.kind is bool


def _parse(text: str, key: Key) -> Any:
    """Convert text to the key's type. If that fails, return it for the schema to report."""
    word = text.strip().lower()
    if key.kind is bool:
        return SWITCH_WORDS.get(word, text)
    if key.kind is list and not word.startswith("["):
        return [_parse(item.strip(), key.item) for item in text.split(",") if item.strip()]
    if key.kind not in (int, float, list, dict, Any):
        return text
    if word in ("none", "null") and key.kind is not Any:
        return None
    for read in (int, float, lambda _: tomli.loads(f"value = {text}")["value"]):
        try:
            return read(text)
        except ValueError:
            continue
        except RecursionError:
            raise JobError(f"command line: {TOO_DEEP}") from None
    return {"true": True, "false": False}.get(word, text)
