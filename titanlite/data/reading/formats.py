"""Which reader and decompressor a file's name calls for."""

import sys
from pathlib import PurePath
from typing import IO

from titanlite.data.reading.arrow_files import read_arrow, read_parquet
from titanlite.data.reading.json_files import read_json
from titanlite.data.reading.rows import Cursor, ReadOptions, RowsRead
from titanlite.data.reading.spreadsheets import read_workbook
from titanlite.data.reading.tables import read_table
from titanlite.data.reading.text_files import TextFile, read_text

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": ZSTD, ".zstd": ZSTD}

PLAIN_TEXT = (".txt", ".text", ".md", ".rst")
TEXT_READERS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], read_json),
    **dict.fromkeys([".csv", ".tsv"], read_table),
    **dict.fromkeys(PLAIN_TEXT, read_text),
}
BINARY_READERS = {
    ".xlsx": read_workbook,
    ".parquet": read_parquet,
    **dict.fromkeys([".arrow", ".feather"], read_arrow),
}
SUFFIXES = [*TEXT_READERS, *BINARY_READERS]
FORMATS = f"{', '.join(SUFFIXES)}, also compressed as {', '.join(COMPRESSIONS)}"


def suffixes(name: str) -> tuple[str, str]:
    """A file name's format and compression: `a.jsonl.gz` gives `.jsonl` and `.gz`."""
    path = PurePath(name.lower())
    if path.suffix in COMPRESSIONS:
        return PurePath(path.stem).suffix, path.suffix
    return path.suffix, ""


def is_readable(name: str) -> bool:
    return suffixes(name)[0] in SUFFIXES


def read_rows(file: IO[bytes], name: str, start: Cursor, options: ReadOptions) -> RowsRead:
    """The rows after `start` in a file that is already decompressed."""
    kind = suffixes(name)[0]
    if kind in BINARY_READERS:
        yield from BINARY_READERS[kind](file, name, start, options)
        return
    with TextFile(file, name, options.encoding) as text:
        try:
            yield from TEXT_READERS[kind](text, start, options)
        except UnicodeError:  # A multi-byte decoder fails on a whole block, so no line is known.
            raise text.undecodable(None) from None
