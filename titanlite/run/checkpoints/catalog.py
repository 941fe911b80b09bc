"""Finding a folder's checkpoints and reading their manifests, without importing torch."""

import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from titanlite.errors import JobError
from titanlite.files import read_json

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
INDEX = ".metadata"


@dataclass(frozen=True)
class Saved:
    """A complete checkpoint. Every field but `path` is a key of its manifest."""

    path: Path
    step: int
    validation_loss: float | None
    has_optimizer: bool
    progress: dict[str, Any]
    file_sizes: dict[str, int]
    index_crc32: int

    @classmethod
    def at(cls, path: str | Path) -> "Saved":
        """Read the manifest, and check that every file is there at its full size."""
        path = Path(path)
        saved = _read_manifest(path)
        for name, size in saved.file_sizes.items():
            if not (path / name).is_file():
                raise damaged(path, f"{name} is missing")
            if (found := (path / name).stat().st_size) != size:
                raise damaged(path, f"{name} has {found:,} bytes in place of {size:,}")
        return saved

    def write_manifest(self, folder: Path) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "path"}
        manifest = {"format_version": FORMAT_VERSION, "crc32": _checksum(fields), **fields}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1, default=str))


def steps_in(folder: Path) -> dict[int, Path]:
    """The `step-N` folders by step, oldest first. Their content is not checked."""
    names = (re.fullmatch(r"step-([0-9]+)", path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


def find(folder: Path, step: int | Literal["best"] | None = None) -> Saved | None:
    """The checkpoint asked for, which must exist, or else the latest if there is one."""
    steps = steps_in(folder)
    if step is None:
        return _under_its_own_name(Saved.at(steps[max(steps)])) if steps else None
    if step == "best":
        if lowest := best_in(folder):
            return Saved.at(lowest.path)
        raise JobError(
            f"No checkpoint in {folder} has a validation loss, so none is the best. Train with "
            "validation and checkpoint.keep_best, or name a step."
        )
    if step not in steps:
        kept = ", ".join(map(str, steps)) or "none"
        raise JobError(f"{folder} has no checkpoint of step {step}. Its steps are: {kept}.")
    return _under_its_own_name(Saved.at(steps[step]))


def described(folder: Path) -> Iterator[Saved]:
    """The checkpoints whose manifest can be read, latest first. Their files are not checked."""
    for path in reversed(steps_in(folder).values()):
        with suppress(JobError):
            yield _under_its_own_name(_read_manifest(path))


def best_in(folder: Path, run: dict[str, Any] | None = None) -> Saved | None:
    """The checkpoint with the lowest loss on one validation set, and the latest of equals.

    The set is that of `run`, a checkpoint's `progress`, or by default the one used most recently.
    """
    bests = best_of_each_set(folder)
    return next((best for best in bests if not run or _validates_alike(best.progress, run)), None)


def best_of_each_set(folder: Path) -> list[Saved]:
    """The best checkpoint on each validation set that the run has used, the most recent set first.

    Losses on different sets cannot be compared.
    """
    sets: list[list[Saved]] = []
    for saved in described(folder):
        if saved.validation_loss is not None and math.isfinite(saved.validation_loss):
            alike = [s for s in sets if _validates_alike(saved.progress, s[0].progress)]
            if alike:
                alike[0].append(saved)
            else:
                sets.append([saved])
    return [min(members, key=attrgetter("validation_loss")) for members in sets]


def _validates_alike(older: dict[str, Any], newer: dict[str, Any]) -> bool:
    if "validation_data" in older or "job" not in older:
        return older.get("validation_data") == newer.get("validation_data")
    # Release 0.1.0 stored no fingerprint of the validation data, so compare the settings.
    before, after = (
        {**run["job"]["validation"], "enable": None, "freq": None} for run in (older, newer)
    )
    return before == after and not newer.get("data_was_reread")


def _under_its_own_name(saved: Saved) -> Saved:
    name = f"step-{saved.step}"
    if saved.path.name != name:
        raise JobError(
            f"The checkpoint {saved.path} holds step {saved.step}, so it has been renamed or "
            f"copied. Name it {name} again, or move it out of {saved.path.parent}."
        )
    return saved


def damaged(path: Path, fault: str) -> JobError:
    """The error for a damaged checkpoint, with advice on how to continue."""
    if not path.exists():
        return JobError(
            f"{path} was deleted while it was being read, probably by a live run. Try again."
        )
    others = [other.name for other in steps_in(path.parent).values() if other != path]
    advice = (
        f"move it out of {path.parent} to use {others[-1]}"
        if others
        else "set job.restart to train from step 0"
    )
    return JobError(f"The checkpoint {path} is damaged: {fault}. Restore it, or {advice}.")


def _read_manifest(path: Path) -> Saved:
    if not (path / MANIFEST).exists():
        raise damaged(path, f"{MANIFEST} is missing, or titanlite did not write it")
    try:
        fields = read_json(path / MANIFEST)
        version, crc32 = int(fields.pop("format_version")), fields.pop("crc32", None)
    except (JobError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"{MANIFEST} cannot be read ({error.__cause__ or error})") from None
    if version > FORMAT_VERSION:
        raise JobError(
            f"The checkpoint {path} has format version {version}, and this titanlite reads up to "
            f"version {FORMAT_VERSION}. Upgrade titanlite."
        )
    if crc32 != _checksum(fields):
        raise damaged(path, f"{MANIFEST} does not match its checksum")
    return Saved(path, **fields)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, default=str).encode())
