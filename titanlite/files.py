"""Atomic writes and JSON files.

A file or folder is written under a hidden draft name, flushed to disk and then renamed. A reader
therefore never sees a half-written one, even if the process is killed or the power fails.
"""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from titanlite.errors import JobError


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, which may start with a byte order mark."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise JobError(f"{path} is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise JobError(f"{path} is nested too deeply to be read as JSON.") from error
    if not isinstance(content, dict):
        raise JobError(f"{path} is not a JSON object: it should start with '{{'.")
    return content


def write_text(path: Path, text: str) -> None:
    """Replace the file's content atomically. If this fails, the old content is still there."""
    draft = draft_of(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))
    try:
        draft.write_text(text, encoding="utf-8")
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _flush(path.parent)


@contextmanager
def writing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty draft, which replaces `folder` if the block ends without an error.

    The caller must make sure that only one process writes `folder` at a time.
    """
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)  # A killed process may have left one.
    draft.mkdir(parents=True)
    try:
        yield draft
        publish(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def draft_of(path: Path) -> Path:
    """Where `path` is written before it gets its real name."""
    return path.with_name(f".{path.name}.partial")


def publish(folder: Path) -> None:
    """Flush the folder's draft to disk and rename it, replacing any folder of that name."""
    draft = draft_of(folder)
    for path in [*draft.rglob("*"), draft]:
        _flush(path)
    old = _hide(folder)
    draft.rename(folder)
    _flush(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that nobody sees it half deleted."""
    shutil.rmtree(_hide(folder), ignore_errors=True)


def unused_name(path: Path, suffix: str = "") -> Path:
    """The first free `name.N`, or `name.N.suffix`, to move `path` aside to."""
    stem = path.name.removesuffix(suffix)
    names = (path.with_name(f"{stem}.{number}{suffix}") for number in count(1))
    return next(name for name in names if not name.exists())


def clear_leftovers(parent: Path) -> None:
    """Delete the folders in `parent` that a killed process was writing or removing."""
    for path in [*parent.glob(".*.partial"), *parent.glob(".*.removed")]:
        shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def _hide(folder: Path) -> Path:
    hidden = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    if folder.exists():
        folder.rename(hidden)
    return hidden
