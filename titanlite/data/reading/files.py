"""A data file on this machine, and which files a path, folder or glob means."""

import difflib
import glob
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, TypeVar

from titanlite.data.reading.formats import (
    COMPRESSIONS,
    FORMATS,
    READERS,
    Cursor,
    Record,
    read_text,
    suffixes,
)
from titanlite.errors import JobError, RunError

log = logging.getLogger(__name__)
T = TypeVar("T")

WHOLE = ""  # The one split of data that has no splits.
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval",
}
NOT_DATA = re.compile(r"(readme|license|licence)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)


@dataclass(frozen=True)
class DataFile:
    name: str
    size: int
    stamp: str
    """Changes whenever the content does."""

    def open(self) -> IO[bytes]:
        return Path(self.name).open("rb")

    def check_unchanged(self) -> None:
        """Stop if the file was edited, replaced or removed since it was listed."""
        # The stamp's last part also changes with the file's permissions, which do not matter here.
        if (
            not Path(self.name).exists()
            or stamp_of(self.name).split()[:2] != self.stamp.split()[:2]
        ):
            raise RunError(
                f"{self.name} was changed or removed while it was being read. Run the same command "
                "again once nothing writes to it. To resume a run, first put the original back."
            )

    def content(self, whole: bool) -> str:
        """A hash of the bytes: all of them, or for a stream both ends and the size."""
        hasher = hashlib.sha256(f"{suffixes(self.name)}{self.size}".encode())
        try:
            with self.open() as file:
                while block := file.read(2**20 if whole else 2**16):
                    hasher.update(block)
                    if not whole:
                        file.seek(max(file.tell(), self.size - 2**16))
        except OSError as error:
            raise JobError(f"Cannot read {self.name}: {error.strerror}.") from None
        self.check_unchanged()
        return hasher.hexdigest()

    def records(self, start: Cursor) -> Iterator[Record]:
        """The rows after `start`, each with the share of the file that has been read."""
        kind, compression = suffixes(self.name)
        self.check_unchanged()
        try:
            with self.open() as raw:
                file = import_module(COMPRESSIONS[compression]).open(raw) if compression else raw

                def share() -> float:  # Of the latest row.
                    return told or raw.tell() / self.size

                for row, after, told in READERS[kind](file, self.name, start):  # noqa: B007
                    yield Record(row, after, share)
        except JobError:
            self.check_unchanged()  # An edit would be the real cause.
            raise
        except Exception as error:  # Each decompressor, and Arrow, has errors of its own.
            self.check_unchanged()
            raise JobError(
                f"Cannot read {self.name} as {kind}{compression}: {error}. "
                "Is it damaged, cut short, or in another format than its name says?"
            ) from error
        self.check_unchanged()


def stamp_of(path: str | Path) -> str:
    status = Path(path).stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def local_file(path: str | Path) -> DataFile:
    if suffixes(str(path))[0] not in READERS:
        raise JobError(f"Cannot tell the format of {path} from its name. Use one of {FORMATS}.")
    try:
        return DataFile(str(path), Path(path).stat().st_size, stamp_of(path))
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}.") from None


def chosen_split(name: str, splits: Mapping[str, T], wanted: Sequence[str]) -> T:
    """The first of the `wanted` splits that the set has."""
    for split in wanted:
        if split in splits:
            return splits[split]
    has = f"its splits are {', '.join(filter(None, splits))}" if any(splits) else "it has no splits"
    raise JobError(
        f'{name} has no split "{wanted[0]}": {has}. Correct data.split or validation.split, '
        "or hold rows out with validation.holdout."
    )


def local_files(location: str, subset: str | None, wanted: Sequence[str]) -> list[DataFile]:
    path = Path(location).expanduser()
    if path.is_dir():
        paths = folder_files(path, subset, wanted)
    elif subset:
        raise JobError(f'data.subset = "{subset}" needs a Hub set or a folder, not {location}.')
    elif path.exists():
        paths = chosen_split(location, {WHOLE: [path]}, wanted)
    else:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        found = data_only([match for match in matches if not match.is_dir()], location)
        if not found:
            raise JobError(not_found(path))
        paths = chosen_split(location, {WHOLE: found}, wanted)
    if not paths:
        raise JobError(f"{location} holds no data files. Their names must end in {FORMATS}.")
    return [local_file(path) for path in paths]


def not_found(path: Path) -> str:
    names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    named_sets = ["python_docs", "c4", "c4_validation", "c4_test"] if len(path.parts) == 1 else []
    near = difflib.get_close_matches(path.name, names + named_sets, n=1)
    return (
        f"The data set {path} was not found: no file or folder matches it, looking from "
        f"{Path.cwd()}. "
        + (f"Did you mean {path.parent / near[0]}?" if near else "A Hub id looks like owner/name.")
    )


def folder_files(folder: Path, subset: str | None, wanted: Sequence[str]) -> list[Path]:
    if (
        not subset and (folder / "dataset_dict.json").exists()
    ):  # From `save_to_disk`, as is the next.
        names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        split = chosen_split(str(folder), {name: folder / name for name in names}, wanted)
        return folder_files(split, None, [WHOLE])
    if not subset and all((folder / name).exists() for name in ("state.json", "dataset_info.json")):
        shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
        paths = [folder / shard["filename"] for shard in shards]
        return chosen_split(str(folder), {WHOLE: paths}, wanted)
    card = folder / "README.md"
    if card.exists() and re.search(rb"(?m)^configs:", card.read_bytes()):  # A Hub set's clone.
        from titanlite.data.reading.hub_sets import split_files

        splits = split_files(str(folder.absolute()), subset, None)
        return [Path(name) for name in chosen_split(str(folder), splits, wanted)]
    if subset:
        if not (folder / subset).is_dir():
            raise JobError(f'{folder} has no subset "{subset}": there is no folder of that name.')
        folder = folder / subset
    paths = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        paths += [Path(parent, name) for name in names]
    paths = data_only(sorted(paths, key=str), str(folder))
    return chosen_split(str(folder), named_splits(paths, folder), wanted)


def data_only(paths: list[Path], location: str) -> list[Path]:
    """Without hidden files, an editor's lock files, READMEs and files in other formats."""
    paths = [p for p in paths if p.name[0] not in ".~" and not NOT_DATA.fullmatch(p.name)]
    others = {path for path in paths if suffixes(path.name)[0] not in READERS}
    if others:
        log.warning(
            "%s: files in no known format, such as %s, are left out (%d in all).",
            *(location, min(others).name, len(others)),
        )
    return [path for path in paths if path not in others]


def named_splits(paths: list[Path], folder: Path) -> dict[str, list[Path]]:
    """A folder's files by the split that their names give, such as `test-01.csv` or `train/`."""
    splits: dict[str, list[Path]] = {}
    words = "|".join(f"(?P<{split}>{spellings})" for split, spellings in SPLIT_WORDS.items())
    pattern, prefix = re.compile(f"(?<![a-z])(?:{words})(?![a-z])"), len(str(folder / "x")) - 1
    for path in paths:
        found = pattern.search(str(path)[prefix:].lower())
        splits.setdefault((found and found.lastgroup) or WHOLE, []).append(path)
    if len(splits) <= 1:
        return {WHOLE: paths, **splits}
    unnamed = splits.get(WHOLE, [])
    # Among many articles, one called `train-travel.txt` is not a split.
    articles = all(READERS[suffixes(path.name)[0]] is read_text for path in paths)
    if articles and len(unnamed) > len(paths) / 2:
        return {WHOLE: paths}
    if unnamed and "train" in splits:
        raise JobError(
            f"{folder} holds a train split, but also {unnamed[0].name}, whose name gives no split. "
            f'Rename or move it, or name the files with a glob such as "{folder}/*train*".'
        )
    for split in filter(None, splits) if unnamed else ():
        log.warning("%s is taken for the %s split, and not trained on.", splits[split][0], split)
    return splits
