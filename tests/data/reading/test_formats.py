"""Files as people save them give the rows that were typed, or a message that names the cause."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import random
import tracemalloc
from importlib import import_module

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from titanlite.data.reading import json_files, spreadsheets, tables, text_files
from titanlite.data.reading.files import local_file
from titanlite.data.reading.formats import ZSTD
from titanlite.data.reading.rows import START, ReadOptions
from titanlite.errors import JobError

ROWS = [
    {"id": "007", "text": "NA"},
    {"id": "1.50", "text": 'two\nlines, "quoted"; é'},
    {"id": "2024-01-02", "text": ""},
    {"id": "None", "text": "last\u2028one"},
]


def table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def arrow(rows, open_writer, batch_rows=3):
    sink, data = io.BytesIO(), pa.Table.from_pylist(rows)
    with open_writer(sink, data.schema) as writer:
        writer.write_table(data, batch_rows)
    return sink.getvalue()


def workbook(*sheets):
    """A cell is a value, or a value and its number format."""
    book, sink = openpyxl.Workbook(), io.BytesIO()  # Its first sheet stays empty.
    for title, rows in zip("AB", sheets, strict=False):
        sheet = book.create_sheet(title)
        for y, row in enumerate(rows, 1):
            for x, cell in enumerate(row, 1):
                value, format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(y, x, value).number_format = format
    book.save(sink)
    return sink.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
ARRAY = json.dumps(ROWS, indent=2).encode()
CSV = table(ROWS)
BOM = b"\xef\xbb\xbf"
FILES = {
    "a.jsonl": JSONL,
    "windows.jsonl": BOM + JSONL.replace(b"\n", b"\r\n\r\n"),
    "lines.json": JSONL.rstrip(),
    "array.json": ARRAY,
    "array.jsonl": BOM + json.dumps(ROWS).encode(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "a.csv": CSV,
    "WINDOWS.CSV": BOM + CSV.replace(b"\n", b"\r\n"),
    "mac.csv": CSV.replace(b"\n", b"\r"),
    "semicolons.csv": table(ROWS, delimiter=";"),
    "hinted.csv": b"sep=;\n" + table(ROWS, delimiter=";"),
    "spaced.csv": CSV.replace(b",", b", ").replace(b",  ", b", "),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "blank.csv": b"\n,\n" + CSV.replace(b"NA\n", b"NA\n\n,\n") + b",\n\n",
    "padded.csv": table([row | {"": ""} for row in ROWS]),
    "joined.csv": table(ROWS[:2]) + BOM + table(ROWS[2:]),
    "a.tsv": table(ROWS, delimiter="\t"),
    "a.xlsx": workbook([[], ["id", "text"], *(row.values() for row in ROWS), [" "]]),
    "a.parquet": arrow(ROWS, pq.ParquetWriter),
    "stream.arrow": arrow(ROWS, pa.ipc.new_stream),
    "file.arrow": arrow(ROWS, pa.ipc.new_file),
    "a.jsonl.gz": gzip.compress(JSONL),
    "a.json.bz2": bz2.compress(ARRAY),
    "a.csv.xz": lzma.compress(CSV),
    "a.jsonl.zst": import_module(ZSTD).compress(JSONL),
    "a.parquet.gz": gzip.compress(arrow(ROWS, pq.ParquetWriter)),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, data, start=START, **options):
        (tmp_path / name).write_bytes(data)
        return list(local_file(name, ReadOptions(**options)).records(start))

    return read


def values(records):
    return [record.row.values for record in records]


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_typed_cells_and_resumes_after_any_row(read, name):
    records = read(name, FILES[name])
    assert values(records) == ROWS
    for n, record in enumerate(records, 1):
        for cursor in (record.after, record.after._replace(offset=0)):
            rest = read(name, FILES[name], cursor)
            assert [r[:2] for r in rest] == [r[:2] for r in records[n:]]
    shares = [record.share for record in records]
    assert shares[0] > 0 and shares == sorted(shares) and shares[-1] <= 1


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "array.json", "a.txt"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "gb18030"])
def test_a_named_encoding_gives_the_same_rows_as_utf8_and_resumes(read, name, encoding):
    text = FILES.get(name, CSV).decode().replace("\u2028", "€").replace("\\u00e9", "é")
    expected, data = values(read(name, text.encode())), text.encode(encoding)
    records = read(name, data, encoding=encoding)
    assert values(records) == expected
    for n, record in enumerate(records, 1):
        assert values(read(name, data, record.after, encoding=encoding)) == expected[n:]
    with pytest.raises(JobError, match=r"line \d: this is not UTF-8 text. Set data.encoding"):
        read(name, data)


def test_a_wrong_encoding_is_reported(read):
    with pytest.raises(JobError, match=r"a.csv: this is not UTF-16 text"):
        read("a.csv", CSV, encoding="utf-16")


def test_a_spreadsheet_cell_is_the_text_that_was_typed(read):
    cells = {
        "007": (7, "000"),
        "1.50": (1.5, "0.00"),
        "1.505": (1.505, "0.00"),
        "3": 3.0,
        "0.3": 0.1 + 0.2,
        "0.00001": 1e-5,
        "123456789012": 123456789012,
        "7%": (0.07, "0%"),
        "-$1,200.50": (-1200.5, '"$"#,##0.00_);[Red]("$"#,##0.00)'),
        "5.00 €": (5, r"0.00\ [$€-407]"),
        "TRUE": True,
        "2024-01-02": (datetime.date(2024, 1, 2), "mm-dd-yy"),
        "2024-01-02 09:30": (datetime.datetime(2024, 1, 2, 9, 30), "m/d/yy h:mm"),
        "09:30:00": (datetime.time(9, 30), "h:mm:ss"),
        "a\nb": "a_x000D_\nb",
        "#N/A": "#N/A",
    }
    data = workbook([["a", "b"], *([cell] for cell in cells.values())])
    assert values(read("a.xlsx", data)) == [{"a": text, "b": ""} for text in cells]


def test_a_workbook_with_several_sheets_needs_one_to_be_named(read):
    data = workbook([["text"], ["first"]], [["text"], ["second"]])
    assert values(read("a.xlsx", data, sheet="B")) == [{"text": "second"}]
    with pytest.raises(JobError, match=r"sheets 'A', 'B'.*data.subset"):
        read("a.xlsx", data)


def test_a_missing_number_is_an_empty_cell(read):
    expected = [{"a": "NaN", "b": None}]
    assert values(read("a.jsonl", b'{"a": "NaN", "b": NaN}')) == expected
    assert (
        values(read("a.parquet", arrow([{"a": "NaN", "b": float("nan")}], pq.ParquetWriter)))
        == expected
    )


def test_a_table_may_have_very_many_columns_up_to_the_limit(read, monkeypatch):
    row = {f"c{n}": "x" for n in range(50_000)}
    assert values(read("a.csv", table([row]))) == [row]
    monkeypatch.setattr(tables, "MOST_COLUMNS", 49_999)
    with pytest.raises(JobError, match="line 1: the table has more than the limit"):
        read("a.csv", table([row]))


def peak_memory_of_refusal(read, name, data, message):
    tracemalloc.start()
    try:
        with pytest.raises(JobError, match=message):
            read(name, data)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": "', b"x"),
        ("a.json", b'[\n{"a": "', b"x"),
        ("a.csv", b"a\n", b"x"),
        ("a.csv", b'a\n"', b"x" * 99 + b"\n"),
        ("a.txt", b"a\n", b"x"),
    ],
)
def test_a_row_past_the_limit_is_refused_without_being_read(read, monkeypatch, name, start, filler):
    monkeypatch.setattr("titanlite.data.reading.rows.LONGEST_ROW", 10**5)
    data = gzip.compress(start + filler * (10**7 // len(filler)), 1)
    assert peak_memory_of_refusal(read, f"{name}.gz", data, "line 2: the row is longer") < 2e6


def test_a_bad_first_line_is_reported_without_reading_the_rest(read):
    data = b"// exported\n" + JSONL * 50_000
    assert peak_memory_of_refusal(read, "a.jsonl", data, "line 1: this is not valid JSON") < 2e6


def test_binary_files_past_the_limits_are_refused(read, monkeypatch):
    monkeypatch.setattr("titanlite.data.reading.rows.LONGEST_ROW", 1000)
    rows = [{"a": "x"}] * 9 + [{"a": "x" * 2000}]
    for name, writer in {"a.parquet": pq.ParquetWriter, "a.arrow": pa.ipc.new_file}.items():
        with pytest.raises(JobError, match=r"row 10\b.*the row is longer"):
            read(name, arrow(rows, writer))
    monkeypatch.setattr(spreadsheets, "LARGEST_WORKBOOK", 1000)
    with pytest.raises(JobError, match="expands to more than the limit"):
        read("a.xlsx", FILES["a.xlsx"])


def test_nesting_is_allowed_up_to_the_limit(read):
    assert read("a.jsonl", b'{"a":' * 99 + b'[], "b": []' + b"}" * 99)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_random_cells_survive_a_table(read, delimiter):
    rng = random.Random(0)
    rows = [
        {column: "".join(rng.choices('a0 ,;\t"\né', k=rng.randrange(6))) for column in "ab"}
        | {"n": str(n)}
        for n in range(300)
    ]
    assert values(read("a.csv", table(rows, delimiter=delimiter))) == rows


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_in_blocks_that_end_anywhere(read, monkeypatch, indent):
    monkeypatch.setattr(json_files, "BLOCK", 7)
    rows = [{"text": "é]" * n, "n": [n, {"m": 1.5}]} for n in range(60)]
    data = json.dumps(rows, indent=indent, ensure_ascii=False).encode()
    records = read("a.json", data)
    assert values(records) == rows
    line = data[: data.rindex(b'"text"')].count(b"\n") + (indent is None)
    assert records[-1].row.where == f"a.json, line {line} (row 60)"


def test_a_json_number_prints_as_typed_and_is_still_a_number(read):
    (row,) = values(read("a.jsonl", b'{"price": 1.50, "big": 1e3}'))
    assert (str(row["price"]), str(row["big"])) == ("1.50", "1e3")
    assert json.dumps(row) == '{"price": 1.5, "big": 1000.0}'


def test_a_tsv_without_quoting_keeps_its_quotes(read):
    assert values(read("a.tsv", b'a\tb\n"Hi," she said\t5" nail\n')) == [
        {"a": '"Hi," she said', "b": '5" nail'}
    ]


def test_a_cell_may_be_long(read):
    assert values(read("a.csv", b'text\n"' + b"a," * 200_000 + b'"\n')) == [
        {"text": "a," * 200_000}
    ]


def test_a_text_file_is_one_document_up_to_the_limit(read, monkeypatch):
    data = BOM + b"one\r\n\r\ntwo\r\nthree\r\n \r\n"
    assert values(read("a.txt", data)) == [{"text": "one\n\ntwo\nthree\n"}]
    monkeypatch.setattr(text_files, "LONGEST_DOCUMENT", 12)
    assert values(read("a.txt", data)) == [{"text": "one\n\ntwo\n"}, {"text": "three\n"}]


def test_the_cursor_after_a_document_counts_line_feeds_as_in_stored_runs(read):
    assert read("a.txt", b"a\rb\r\nc\nd")[0].after == (8, 2)


def test_a_json_column_is_parsed_once(read):
    cells = pa.array(['{"content": "123", "n": null}', '"text"'], pa.json_())
    sink = io.BytesIO()
    pq.write_table(pa.table({"a": cells, "b": pa.ListArray.from_arrays([0, 2, 2], cells)}), sink)
    parsed = [{"content": "123", "n": None}, "text"]
    assert values(read("a.parquet", sink.getvalue())) == [
        {"a": parsed[0], "b": parsed},
        {"a": "text", "b": []},
    ]


def test_a_float32_cell_prints_without_digits_that_it_never_had(read):
    sink = io.BytesIO()
    pq.write_table(pa.table({"a": pa.array([0.1], pa.float32()), "b": [0.1 + 0.2]}), sink)
    assert values(read("a.parquet", sink.getvalue())) == [{"a": 0.1, "b": 0.1 + 0.2}]


def test_objects_that_arrow_merged_come_back_as_written(read):
    rows = [{"calls": [{"arguments": {"city": "Oslo"}}, {"arguments": {"days": 3}}]}]
    assert values(read("a.parquet", arrow(rows, pq.ParquetWriter))) == rows


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n', r"a.jsonl, line 3: .*not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n"text"\n', r"a.jsonl, line 2: .*JSON object"),
        ("a.json", b'[\n{"a": 1},\n{"a" 2}\n]', r"a.json, line 3: .*not valid JSON"),
        ("a.json", b'[\n{"a": 1},\n{"a": 2}', r"a.json, line 3: .*cut short"),
        ("a.json", '[\n{"a": 1},\n{"a": "é"}]'.encode("cp1252"), r"a.json, line 3: .*UTF-8"),
        ("a.json", b'{"q": {"0": "a", "1": "b"}, "a": {"0": 1, "1": 2}}', r"line 1: .*records"),
        ("a.csv", b'a,b\n"1\n2",3\n4,5,6\n', r"a.csv, line 4: the row has 3 cells"),
        ("a.csv", b"a,b\n1\n", r"a.csv, line 2: the row has 1 cell"),
        ("a.csv", b'a,b\n1,"open\n3,4\n', r"a.csv, line 2: .*double quote"),
        ("a.tsv", b'a\tb\n1\t"open\n3\t4\n', r"a.tsv, line 2: .*double quote"),
        ("a.csv", b"a,a\n1,2\n", r"line 1: the header names a twice"),
        ("a.csv", "a\nok\ncafé\n".encode("cp1252"), r"a.csv, line 3: .*UTF-8"),
        ("a.csv", "a\nok\n".encode("utf-16"), r"a.csv, line 1: .*UTF-8"),
        ("a.txt", "ok".encode("utf-16-le"), r"a.txt, line 1: .*UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL)[:-12], r"a.jsonl.gz.*cut short"),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:-5], r"a.jsonl.zst.*cut short"),
        ("a.parquet", b"not parquet", r"a.parquet.*damaged"),
        ("a.jsonl", b'{"a":' * 101 + b"1" + b"}" * 101, r"line 1: .*100 levels"),
        ("a.jsonl", b'{"a":' * 10**5 + b"}", r"line 1: .*100 levels"),
        ("a.json", b'[\n{"a":' + b"[" * 10**5, r"line 2: .*100 levels"),
        ("a.json", b"[" * 10**5, r"line 1: .*100 levels"),
        ("a.jsonl", b'{"a": 1e999}', r"line 1: a number is too large"),
        ("a.json", b'[{"a": ' + b"9" * 10**5 + b"}]", r"line 1: a number is too large"),
        ("a.xlsx", workbook([["a"], ["=1+1"]]), r"row 2: the formula in A2 has no stored result"),
        ("a.xlsx", workbook([["Title"], ["a", "b"]]), r"row 2: .*Remove any title"),
        ("a.xlsx", b"not a workbook", r"a.xlsx.*damaged"),
        ("a.pkl", b"", r"format of a.pkl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_is_reported_with_its_file_and_line(read, name, data, message):
    with pytest.raises(JobError, match=message):
        read(name, data)
