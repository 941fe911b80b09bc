"""The cache folder.

An entry is a folder that one process builds under a lock. It appears complete or not at all, and
it is checked against its checksums before it is used.
"""

import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from titanlite.errors import JobError, RunError
from titanlite.files import read_json, write_text, writing_folder

log = logging.getLogger(__name__)

VERSION = 2  # Part of every key: raise it when tokens, packing or an entry's files change.
SECONDS_BETWEEN_REPORTS = 5
CHECKSUMS = "checksums.json"
ALWAYS_CHECKED_BYTES = 2**28  # A larger file is read again only if its size or time has changed.
MORE_ROOM = "Set TITANLITE_CACHE to a folder that can be written and has room."


def cache_root() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    hf_home = Path(os.environ.get("HF_HOME") or user_cache / "huggingface")
    return Path(os.environ.get("TITANLITE_CACHE") or hf_home / "titanlite").expanduser()


def digest(key: Any) -> str:
    """A hash of a JSON value. Checkpoints store these, so it must not change between releases."""
    text = json.dumps(key, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def entry(kind: str, key: Any) -> Path:
    return cache_root() / kind / digest([VERSION, key])


def free_bytes() -> int:
    root = cache_root().absolute()
    return shutil.disk_usage(next(p for p in (root, *root.parents) if p.exists())).free


def progress_file(folder: Path) -> Path:
    """Marks an entry that is being built. A long build reports there to the ranks that wait."""
    return folder.with_suffix(".partial")


def progress_of(folder: Path) -> str:
    try:
        return progress_file(folder).read_text() or "waiting"
    except OSError:
        return "waiting"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold an entry's lock, waiting for it with no time limit. A killed process releases it."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=SECONDS_BETWEEN_REPORTS)
            except Timeout:  # Report for the rank that has the lock, whose log may be hidden.
                log.info("Another process is preparing the same data: %s.", progress_of(folder))
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise RunError(f"Cannot write the cache in {cache_root()}: {error}. {MORE_ROOM}") from error


def built(folder: Path, build: Callable[[Path], None]) -> Path:
    """Return `folder`, after calling `build` to fill it if it is missing or damaged."""
    if is_intact(folder):
        return folder
    with locked(folder):
        if is_intact(folder):  # Another process built it while this one waited.
            return folder
        if folder.exists():
            log.warning("The cache entry %s is damaged, so it is built again.", folder)
        with writing_folder(folder) as draft:
            progress_file(folder).write_text("")
            try:
                build(draft)
            finally:
                progress_file(folder).unlink()
            files = {path.name: [*size_and_time(path), checksum(path)] for path in draft.iterdir()}
            (draft / CHECKSUMS).write_text(json.dumps(files))
    return folder


def is_intact(folder: Path) -> bool:
    """Whether an entry's files still hold what was written to them."""
    try:
        files, copied = read_json(folder / CHECKSUMS), False
        for name, (size, time, expected) in files.items():
            now = size_and_time(folder / name)
            if size <= ALWAYS_CHECKED_BYTES or now != [size, time]:
                if now[0] != size or checksum(folder / name) != expected:
                    return False
                files[name] = [*now, expected]
                copied = copied or now[1] != time
    except (JobError, OSError):
        return False
    if copied:  # Record the new times, so that the next start need not read the large files.
        with suppress(OSError):
            write_text(folder / CHECKSUMS, json.dumps(files))
    return True


def size_and_time(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return value


def remembered(kind: str, key: Any, compute: Callable[[], Any]) -> Any:
    """The JSON value that `compute` gave the first time that any process asked for `key`."""

    def build(folder: Path) -> None:
        (folder / "value.json").write_text(json.dumps({"value": compute()}))

    return read_json(built(entry(kind, key), build) / "value.json")["value"]


@contextmanager
def notes(kind: str, key: Any) -> Iterator[dict[str, Any]]:
    """A dictionary that lasts between runs and may change, held by one process at a time."""
    path = entry(kind, key).with_suffix(".json")
    with locked(path):
        try:
            before = read_json(path)
        except JobError:  # Missing or damaged notes are worked out again.
            before = {}
        after = dict(before)
        yield after
        if after != before:
            write_text(path, json.dumps(after))
