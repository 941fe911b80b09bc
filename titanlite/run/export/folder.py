"""Replacing `export/` or `adapter/` without deleting anything that a user put there."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from titanlite import files
from titanlite.errors import JobError, RunError

log = logging.getLogger(__name__)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield a draft, which replaces `folder` once it is complete.

    A hidden file beside the folder lists what was written. The old folder is deleted only if it
    holds nothing else, and none of those files has changed. Otherwise it is moved to `name.N`.
    """
    folder = folder.resolve()
    record = folder.with_name(f".{folder.name}.json")
    try:
        with FileLock(folder.with_name(".export.lock")):
            with files.writing_folder(folder) as draft:
                yield draft
                _move_aside_if_changed(folder, record)
            files.write_text(record, json.dumps(_listing(folder)))
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {folder}: {error}. The checkpoint is intact. Fix that, and run "
            "`titanlite export`."
        ) from None


def _move_aside_if_changed(folder: Path, record: Path) -> None:
    written = {}
    with suppress(JobError):  # Without the record, any file may be the user's.
        written = files.read_json(record)
    if changed := [name for name, stamp in _listing(folder).items() if written.get(name) != stamp]:
        aside = folder.rename(files.unused_name(folder))
        log.warning(
            "Moved the old %s to %s, since its %s may be yours.", folder, aside, min(changed)
        )


def _listing(folder: Path) -> dict[str, list[int]]:
    """The size and modification time of each entry."""
    stats = {path.name: path.lstat() for path in folder.glob("*")}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}
