"""From a job file and overrides to a checked `Job`: merge the layers, check, fill defaults."""

import datetime
import logging
import os
from collections.abc import Iterator, Sequence, Set
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from titanlite.config import checks
from titanlite.config.defaults import with_defaults
from titanlite.config.files import Layer, layer_from, read_layers
from titanlite.config.keys import MIX, Key, find_key, is_section, keys_in, nearest_key, shown
from titanlite.config.limits import MOST_FAULTS_SHOWN, MOST_LEVELS, value_fault
from titanlite.config.overrides import read_overrides
from titanlite.config.schema import Job
from titanlite.errors import JobError

log = logging.getLogger(__name__)

SHARD_DEGREE = "parallelism.data_parallel_shard_degree"
MINUS_ONE_IS_DEFAULT = (SHARD_DEGREE, "training.global_batch_size", "validation.steps")

VALIDATION_SET = [f"validation.{key}" for key in ("dataset", "dataset_path", "subset", "revision")]

# When a file or an override changes the key on the left, the inherited keys on the right no longer
# apply, and are dropped. For example, a new data set does not keep the old one's revision.
DISPLACES = {
    "model.pretrained": ["model.name", "model.flavor", "model.revision"],
    "model.name": ["model.pretrained", "model.revision"],
    "model.flavor": ["model.pretrained", "model.revision"],
    "training.dataset": ["training.dataset_path", "data.revision", MIX],
    "data.mix.0.dataset": ["training.dataset", "training.dataset_path"],
    "data.text": ["data.prompt", "data.response", "data.system", "data.chosen", "data.rejected"],
    "data.response": ["data.text", "data.chosen", "data.rejected"],
    "data.chosen": ["data.text", "data.response"],
    "validation.dataset": ["validation.dataset_path", "validation.revision", "validation.holdout"],
    "validation.split": ["validation.holdout"],
    "validation.holdout": [*VALIDATION_SET, "validation.split"],
}


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """Load a job file. Defaults that depend on the data or the hardware are filled in later."""
    path = Path(path).expanduser()
    job = _build([*read_layers(path), read_overrides(overrides)], str(path), path.stem)
    module, is_users_own, _ = (job.objective.name or "").partition(":")
    beside = path.parent / module.partition(".")[0]
    if is_users_own and (os.path.isdir(beside) or os.path.isfile(f"{beside}.py")):  # noqa: PTH112, PTH113
        return job.filled(objective={"folder": str(path.parent.resolve())})
    return job


def job_from(document: dict[str, Any]) -> Job:
    """As `load_job`, from a job file's parsed content."""
    return _build([layer_from(document, "job")], "job", "job")


def _build(layers: list[Layer], file: str, stem: str) -> Job:
    settings: dict[str, Any] = {}
    origins: dict[str, str] = {}
    faults: dict[str, str] = {}
    for layer in layers:
        _drop(settings, {*_displaced(layer.settings, settings), *layer.settings})
        for name, value in _last_values(layer.settings):
            origins[name] = layer.origin
            if not (find_key(name) or (value is None and is_section(name))):
                faults[name] = _unknown(name) if len(faults) < MOST_FAULTS_SHOWN else ""
            if value is not None:
                settings[name] = value

    job = _validate(settings, faults)
    # A key that is misspelt or faulty would otherwise be reported again as missing.
    excused = {*faults, *map(nearest_key, islice(faults, MOST_FAULTS_SHOWN))}
    faults |= {key: why for key, why in checks.faults(job) if key not in excused}

    def line(name: str, text: str) -> str:
        showable = name in settings and not value_fault(settings[name])
        value = f" = {shown(settings[name])[:200]}" if showable else ""
        return f"{origins.get(name, file)}: {name[:200]}{value}: {text}"

    if not job.job.dump_folder and (why := value_fault(stem)):  # The run is named after the file.
        faults["the job file's name"] = why
    if faults:
        lines = [line(name, why) for name, why in islice(faults.items(), MOST_FAULTS_SHOWN)]
        more = len(faults) - len(lines)
        raise JobError("\n".join(lines) + f"\nAnd {more:,} more." * bool(more))
    for name, why in checks.notices(job):
        log.warning("%s", line(name, why))
    if settings.get(SHARD_DEGREE) == -1:
        job = job.filled(
            parallelism={"data_parallel_replicate_degree": 1, "tensor_parallel_degree": 1}
        )
    return with_defaults(job, stem)


def _with_sections(name: str) -> Iterator[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    return accumulate(name.split(".", MOST_LEVELS), lambda section, part: f"{section}.{part}")


def _drop(settings: dict[str, Any], names: Set[str]) -> None:
    """Remove these keys, and all keys in these sections."""
    for name in [name for name in settings if not names.isdisjoint(_with_sections(name))]:
        del settings[name]


def _last_values(settings: dict[str, Any]) -> list[tuple[str, Any]]:
    """One layer's settings, without those whose whole section is set or unset further on."""
    places = {name: place for place, name in enumerate(settings)}
    return [
        (name, value)
        for name, value in settings.items()
        if all(places.get(section, -1) <= places[name] for section in _with_sections(name))
    ]


def _displaced(new: dict[str, Any], inherited: dict[str, Any]) -> list[str]:
    """The inherited keys that no longer apply once the `new` settings are made."""
    changed = {
        name: value if isinstance(value, str) else ""
        for name, value in new.items()
        if value is not None and value != inherited.get(name)
    }
    names = [name for key in changed for name in DISPLACES.get(key, [])]
    for key, section in (("training.dataset", "data"), ("validation.dataset", "validation")):
        if key in changed and os.path.isfile(changed[key]):  # noqa: PTH113 (never raises)
            names += [f"{section}.subset", f"{section}.split"]
    if "model.pretrained" in changed and "model.flavor" in inherited:
        # The tokenizer that was chosen for random weights is not the one these were trained with.
        folder = changed["model.pretrained"]
        if not os.path.isdir(folder) or any(Path(folder).glob("tokenizer*")):  # noqa: PTH112
            names.append("model.hf_assets_path")
    return names


def _validate(settings: dict[str, Any], faults: dict[str, str]) -> Job:
    """Add invalid keys to `faults`, and return the job without them, for the later checks."""
    valid = {}
    for name, value in settings.items():
        if not (key := find_key(name)):
            continue
        if why := value_fault([name, value]):
            faults[name] = why
        elif name.count(".") > MOST_LEVELS:
            faults[name] = f"a key has at most {MOST_LEVELS} parts."
        else:
            valid[name] = _normalized(name, value, key)
    while True:
        try:
            return Job.model_validate(_nested(valid), strict=True)
        except ValidationError as error:
            found = dict(_schema_faults(error, valid))
            faults |= found | faults
            _drop(valid, {name if name in valid else MIX for name in found})


def _unknown(name: str) -> str:
    if name.endswith((".extends", ".unset")):
        return "this key belongs at the top of the file, above the first [section]."
    if is_section(name):
        return f"this is a section: write [{name}], and its keys below it."
    if nearest := nearest_key(name):
        return f"no such key. The nearest is {nearest}; `titanlite --help-keys` lists them all."
    section = name.rpartition(".")[0]
    if keys := keys_in(section):
        return f"no such key. Those of {section} are {', '.join(keys)}."
    return "no such key. `titanlite --help-keys` lists them all."


def _normalized(name: str, value: Any, key: Key) -> Any:
    """Accept other spellings of a value, such as 1e3 for 1000, where they are unambiguous."""
    if name in MINUS_ONE_IS_DEFAULT and value == -1:
        return None
    if name.startswith("model.config.") and value in ("null", "None"):
        return None
    if key.kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if key.kind in (str, Any) and type(value) is datetime.date:
        return value.isoformat()
    if name == "objective.loss_type" and isinstance(value, str):
        return [value]
    if name == "objective.labels" and isinstance(value, list):
        return [shown(label) if isinstance(label, int) else label for label in value]
    if name.endswith("selective_ac_option") and type(value) is int:
        return str(value)
    if checks.is_path(name) and isinstance(value, str):
        return os.path.expanduser(value)  # noqa: PTH111 (Path would respell URLs and globs)
    return value


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn dotted keys back into nested tables, and `data.mix.N` into a list."""
    document: dict[str, Any] = {}
    for name, value in settings.items():
        *sections, last = name.split(".")
        table = document
        for section in sections:
            inner = table.get(section)
            table[section] = dict(inner) if isinstance(inner, dict) else {}
            table = table[section]
        table[last] = value
    if indices := [int(name.split(".")[2]) for name in settings if name.startswith(MIX + ".")]:
        parts, count = document["data"]["mix"], min(max(indices), len(indices)) + 1
        document["data"]["mix"] = [parts.get(str(index), {}) for index in range(count)]
    return document


def _schema_faults(error: ValidationError, settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for fault in error.errors():
        place = ".".join(map(str, fault["loc"]))
        name = next((name for name in _with_sections(place) if name in settings), place)
        key = find_key(name)
        if fault["type"] == "missing":
            yield name, "each set of a mix needs this key."
        elif name == MIX:
            yield name, "write each set of a mix under a heading of its own, [[data.mix]]."
        elif key and fault["type"].endswith(("_type", "literal_error")):
            quotes = ", in quotes" if key.kind is str else ""
            if key.kind in (bool, int, float) and isinstance(fault["input"], str):
                quotes = ", not text"
            yield name, f"expected {key.takes}{quotes}."
        else:
            yield name, fault["msg"].removeprefix("Input ") + "."
