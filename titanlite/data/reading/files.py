"""One data file: its hash, its rows, and whether it has changed."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, TypeVar

from titanlite.data.reading.formats import COMPRESSIONS, FORMATS, is_readable, read_rows, suffixes
from titanlite.data.reading.rows import Cursor, ReadOptions, Record
from titanlite.errors import JobError, RunError

T = TypeVar("T")

WHOLE = ""  # The name of the only split of data that has no splits.
END_BYTES = 2**16


@dataclass(frozen=True)
class DataFile:
    name: str
    size: int
    stamp: str
    """Changes whenever the content does."""
    options: ReadOptions

    @property
    def identity(self) -> tuple[str, str]:
        """The same for any two paths to the same rows."""
        return os.path.realpath(self.name), repr(self.options)

    def open(self) -> IO[bytes]:
        return Path(self.name).open("rb")

    def check_unchanged(self) -> None:
        """Stop if the file was edited, replaced or removed since it was listed."""
        # The stamp's last part also changes with the file's permissions, which do not matter here.
        now = stamp_of(self.name) if Path(self.name).exists() else ""
        if now.split()[:2] != self.stamp.split()[:2]:
            raise RunError(
                f"{self.name} was changed or removed while it was being read. Run the same command "
                "again once nothing writes to it. To resume a run, first put the original back."
            )

    def content_hash(self, whole: bool) -> str:
        """A hash of the size and of all the bytes, or only of those at both ends."""
        hasher = hashlib.sha256(f"{suffixes(self.name)}{self.size}".encode())
        try:
            with self.open() as file:
                while block := file.read(2**20 if whole else END_BYTES):
                    hasher.update(block)
                    if not whole:
                        file.seek(max(file.tell(), self.size - END_BYTES))
        except OSError as error:
            raise JobError(f"Cannot read {self.name}: {error.strerror}.") from None
        self.check_unchanged()
        return hasher.hexdigest()

    def records(self, start: Cursor) -> Iterator[Record]:
        """The rows after `start`."""
        kind, compression = suffixes(self.name)
        offsets_are_bytes = not (compression or self.options.encoding)
        self.check_unchanged()
        try:
            with self.open() as raw:
                file = import_module(COMPRESSIONS[compression]).open(raw) if compression else raw
                for row, after, share in read_rows(file, self.name, start, self.options):
                    if share is None:
                        share = ((offsets_are_bytes and after.offset) or raw.tell()) / self.size
                    yield Record(row, after, share)
        except Exception as error:  # Each decompressor, and Arrow, has errors of its own.
            self.check_unchanged()  # An edit would be the real cause.
            if isinstance(error, JobError):
                raise
            if isinstance(error, MemoryError):
                raise RunError(f"Memory ran out while reading {self.name}.") from None
            raise JobError(
                f"Cannot read {self.name} as {kind}{compression}: {error}. "
                "Is it damaged, cut short, or in another format than its name says?"
            ) from error
        self.check_unchanged()


def stamp_of(path: str | Path) -> str:
    status = Path(path).stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def local_file(path: str | Path, options: ReadOptions) -> DataFile:
    if not is_readable(str(path)):
        raise JobError(f"Cannot tell the format of {path} from its name. Use one of {FORMATS}.")
    try:
        return DataFile(str(path), Path(path).stat().st_size, stamp_of(path), options)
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
