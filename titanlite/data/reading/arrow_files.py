"""Parquet and Arrow files."""

import math
from typing import IO, Any

import numpy as np

from titanlite.data.reading import rows
from titanlite.data.reading.json_files import parse_json
from titanlite.data.reading.rows import Cursor, ReadOptions, Row, RowsRead, row_too_long

BATCH_ROWS, BATCH_BYTES = 1024, 2**26  # About the most that is turned into Python objects at once.


def read_parquet(file: IO[bytes], name: str, start: Cursor, options: ReadOptions) -> RowsRead:
    from pyarrow.parquet import ParquetFile

    # Reading ahead would call the Python file from Arrow's threads, which can outlive Python.
    table, before = ParquetFile(file, pre_buffer=False), 0
    total = table.metadata.num_rows
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        if not group.num_rows or before + group.num_rows <= start.passed:
            before += group.num_rows
            continue
        row_bytes = group.total_byte_size // group.num_rows + 1
        if row_bytes > rows.LONGEST_ROW:  # Known before anything is decompressed.
            raise row_too_long(f"{name}, row {before + 1} or one soon after it")
        size = max(1, min(BATCH_ROWS, BATCH_BYTES // row_bytes))
        for batch in table.iter_batches(size, row_groups=[number], use_threads=False):
            for row, after, _ in batch_rows(batch, name, before, start, options):
                yield row, after, after.passed / total
            before += len(batch)


def read_arrow(file: IO[bytes], name: str, start: Cursor, options: ReadOptions) -> RowsRead:
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        batches = ipc.open_stream(file)
    else:
        table = ipc.open_file(file)
        batches = map(table.get_batch, range(table.num_record_batches))
    before = 0
    for batch in batches:
        for first in range(0, len(batch), BATCH_ROWS):
            yield from batch_rows(
                batch.slice(first, BATCH_ROWS), name, before + first, start, options
            )
        before += len(batch)


def batch_rows(batch: Any, name: str, before: int, start: Cursor, options: ReadOptions) -> RowsRead:
    """The rows after `start` in an Arrow batch that follows `before` rows of its file."""
    skip = max(start.passed - before, 0)
    batch = batch[skip:]
    places = matching_places(batch, options.filters) if options.filters else range(len(batch))
    batch = batch.select(options.columns) if options.columns else batch
    for place in places if batch.nbytes > rows.LONGEST_ROW else ():
        if batch.slice(place, 1).nbytes > rows.LONGEST_ROW:
            raise row_too_long(f"{name}, row {before + skip + place + 1}")
    kinds, values = {field.name: field.type for field in batch.schema}, batch.to_pylist()
    for place in places:
        cells = {column: as_written(cell, kinds[column]) for column, cell in values[place].items()}
        number = before + skip + place + 1
        yield Row(cells, f"{name}, row {number}"), Cursor(0, number), None


def matching_places(batch: Any, filters: list[Any]) -> list[int]:
    """The indices of the rows that pass `filters`, which have the form that pyarrow defines."""
    from pyarrow import array, table
    from pyarrow.parquet import filters_to_expression

    numbered = table(batch).append_column("place in the batch", array(range(len(batch)), "int64"))
    return sorted(numbered.filter(filters_to_expression(filters))[-1].to_pylist())


def as_written(value: Any, kind: Any) -> Any:
    """A value of the Arrow type `kind`, as it was before Arrow stored it."""
    if isinstance(value, dict):  # Differing objects were merged, with nulls for the others' keys.
        return {k: as_written(v, kind[k].type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float | tuple):
        return [as_written(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json(value)
    if isinstance(value, float) and math.isnan(value):  # A missing number.
        return None
    if isinstance(value, float) and str(kind) == "float":  # 0.1, not 0.10000000149011612.
        return float(str(np.float32(value)))
    return value
