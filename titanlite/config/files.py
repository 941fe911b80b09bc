"""Reading a job file, and the files that it extends, as dotted keys."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from titanlite.config.keys import KEYS, MIX, is_section
from titanlite.config.limits import MOST_BYTES, MOST_LEVELS, TOO_DEEP, is_too_deep
from titanlite.config.write import own_run_folder
from titanlite.errors import JobError


@dataclass(frozen=True)
class Layer:
    """The settings of one file, or of the command line. `None` unsets a key or a section."""

    origin: str
    settings: dict[str, Any]


def read_layers(path: Path, extended_by: tuple[Path, ...] = ()) -> list[Layer]:
    """The layers of the files that this one extends, outermost first, and then its own."""
    if len(extended_by) > MOST_LEVELS:
        raise JobError(f"{extended_by[0]}: `extends` leads through more than {MOST_LEVELS} files.")
    if os.path.realpath(path) in map(os.path.realpath, extended_by):
        circle = " extends ".join(map(str, (*extended_by, path)))
        raise JobError(f"{circle}: these files extend each other. Remove one `extends`.")
    text = _read_text(path, f", which {extended_by[-1]} extends" if extended_by else "")
    document = _parse(path, text)
    parent = document.pop("extends", None)
    layer = layer_from(document, str(path))
    if extended_by:
        layer.settings.pop("job.dump_folder", None)
    named = layer.settings.get("job.dump_folder")
    if isinstance(named, str) and named.isprintable():
        layer.settings["job.dump_folder"] = own_run_folder(path, text, named) or named
    if parent is None:
        return [layer]
    if not isinstance(parent, str) or not parent.isprintable():
        raise JobError(f"{path}: `extends` takes one file's path, with forward slashes.")
    parent_path = path.parent / Path(parent.replace("\\", "/")).expanduser()
    return [*read_layers(parent_path, (*extended_by, path)), layer]


def layer_from(document: dict[str, Any], origin: str) -> Layer:
    if is_too_deep(document):
        raise JobError(f"{origin}: {TOO_DEEP}")
    settings = dict(flatten(document))
    unset = settings.pop("unset", [])
    names = unset if isinstance(unset, list) else [unset]
    if not all(isinstance(name, str) for name in names):
        raise JobError(f'{origin}: unset takes a list of keys, such as ["training.epochs"].')
    return Layer(origin, dict.fromkeys(names) | settings)


def flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested tables as dotted keys. Each entry of a table like `model.config` is one value."""
    for key, value in table.items():
        name = prefix + key
        if name == MIX and isinstance(value, list) and all(isinstance(v, dict) for v in value):
            yield name, None  # A mix replaces an inherited mix instead of merging with it.
            for index, part in enumerate(value):
                yield from ((f"{name}.{index}.{k}", v) for k, v in part.items())
        elif not isinstance(value, dict):
            yield name, value
        elif name in KEYS and KEYS[name].kind is dict:
            yield from ((f"{name}.{k}", v) for k, v in value.items())
        elif is_section(name) or (value and name not in KEYS):
            yield from flatten(value, name + ".")
        else:
            yield name, value


def _read_text(path: Path, context: str) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise JobError(f"Cannot read the job file {path}{context}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise JobError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    if len(text) > MOST_BYTES:
        raise JobError(
            f"{path} is over {MOST_BYTES // 2**20} MiB, the limit for a job file. If it is data, "
            "name it in a job's training.dataset."
        )
    return text


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        # Naming the character shows a curly quote or a no-break space for what it is.
        found = line[error.colno - 1 : error.colno]
        what = f" ({unicodedata.name(found, ascii(found))})" if found else ""
        raise JobError(
            f"{path}, line {error.lineno}: not valid TOML: {error.msg}, at column "
            f"{error.colno}{what}.\n    {line[:200]}\nWrite each key once, as key = value, with "
            'values such as "text", 3e-4, true or ["a", "b"]. Write paths with forward slashes.'
        ) from None
    except RecursionError:
        raise JobError(f"{path}: {TOO_DEEP}") from None
    except ValueError:  # Python refuses to parse an integer of thousands of digits.
        raise JobError(f"{path}: a number in it is too large.") from None
