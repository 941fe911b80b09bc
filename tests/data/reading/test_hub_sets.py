"""Hub sets through the real `datasets` and Hub client, against a Hub on loopback."""

import gzip
import io
import itertools
import json
import random
import socket
import sys
import time
from types import SimpleNamespace

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants
from huggingface_hub.utils import _http

from tests.data.numbered import corpus_for, documents, global_batches, job_for, take, texts
from tests.data.reading.mock_hub import COMMIT, MockHub
from titanlite import cli
from titanlite import hub as hub_module
from titanlite.data import streamed_set, tokens
from titanlite.data.reading import hub_sets, sources
from titanlite.data.reading.sources import training_sources
from titanlite.errors import JobError, RunError


def card(configs):
    entries = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\nconfigs: {json.dumps(entries)}\n---\n".encode()


def json_gz(rows):
    return gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode())


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=50)
    return sink.getvalue()


RANDOM = random.Random(0)
REPOS = {
    "allenai/c4": {
        "README.md": card(
            {
                "realnewslike": {"train": "realnewslike/*.json.gz"},
                "en": {
                    "train": "en/c4-train.*.json.gz",
                    "validation": "en/c4-validation.*.json.gz",
                },
            }
        ),
        "en/c4-train.00000-of-00002.json.gz": json_gz(documents(400, name="first")),
        "en/c4-train.00001-of-00002.json.gz": json_gz(documents(400, name="second")),
        "en/c4-validation.00000-of-00001.json.gz": json_gz(documents(30, name="held")),
        "realnewslike/c4-train.00000-of-00001.json.gz": json_gz(documents(3, name="news")),
    },
    "org/web": {
        "README.md": card(
            {"default": {"train": "data/*/*"}, "sample-10BT": {"train": "sample/10BT/*"}}
        ),
        "data/2024/000.parquet": parquet(documents(3, name="all")),
        "sample/10BT/000.parquet": parquet(
            [
                row | {"filler": RANDOM.randbytes(300).hex()}
                for row in documents(1000, name="sample")
            ]
        ),
    },
    "org/codes": {"train.csv": b"text\n007\n1.50\nNA\n", "test.csv": b"text\n008\n"},
    "org/gated": {"README.md": b"", "train.csv": b"text\na\n"},
    "org/script": {"script.py": b"raise SystemExit", "train.csv": b"text\na\n"},
}
WEB = {"subset": "sample-10BT", "streaming": True}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = MockHub(REPOS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TITANLITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    settings = {
        constants: {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        },
        datasets.config: {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_OFFLINE": False,
            "HF_DATASETS_CACHE": tmp_path / "datasets",
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
        },
        hub_sets: {"BLOCK": 512},
        hub_module: {"FIRST_WAIT": 0.001, "RETRY_WITHOUT_NETWORK": 0.01, "ANSWER_LASTS": 0},
        _http: {"time": SimpleNamespace(sleep=lambda seconds: None, time=time.time)},
        streamed_set: {"WINDOW_TOKENS": 0, "WINDOW_SEQUENCES": 10},
        tokens: {"CHUNK_ROWS": 10},
    }
    for module, values in settings.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    look_up = socket.getaddrinfo

    def on_loopback(host, *args, **kwargs):
        return (
            look_up(host, *args, **kwargs)
            if host == "127.0.0.1"
            else pytest.fail(f"{host} was asked")
        )

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    HfFileSystem.clear_instance_cache()
    yield hub
    hub.stop()


def read(*args, **sections):
    return [row.values["text"] for row in training_sources(job_for(*args, **sections))[0].rows()]


def test_a_hub_csv_keeps_its_cells_is_pinned_and_then_needs_no_hub(hub, monkeypatch):
    assert read("org/codes") == ["007", "1.50", "NA"]
    first = corpus_for("org/codes", validation={"split": "test"})
    assert texts(first.validation_batches(1, 0, 1)) == ["008"]
    assert first.pinned(first.job).data.revision == COMMIT
    hub.stop()
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert corpus_for("org/codes", validation={"split": "test"}).summary() == first.summary()
    assert read("org/codes") == ["007", "1.50", "NA"]


def test_a_look_at_the_first_rows_downloads_no_file(tmp_path):
    assert read("org/codes")
    assert not list(tmp_path.glob("hub/**/train.csv"))


def test_c4_streams_its_english_part_and_c4_test_is_its_start(hub, monkeypatch):
    monkeypatch.setattr(sources, "C4_TEST_DOCUMENTS", 20)
    assert read("c4_test") == [row["text"] for row in documents(20, name="first")]
    assert corpus_for("c4_test").sequences_per_epoch
    for validation in ({"dataset": "c4_validation"}, {"split": "validation"}):
        corpus = corpus_for("c4", validation=validation)
        assert corpus.sequences_per_epoch is None
        assert {text[:4] for text in texts(take(corpus, 50, 8))} == {"firs", "seco"}
        assert {text[:4] for text in texts(corpus.validation_batches(8, 0, 1))} == {"held"}


NUMBERS = [{"text": f"t{n}", "n": n} for n in range(120)]
TEXT = b"one\ntwo\n\n\nthree\r\nfour\n"


def add_set(hub, file, data, **settings):
    config = {"config_name": "default", "data_files": file, **settings}
    readme = f"---\nconfigs: {json.dumps([config])}\n---\n".encode()
    hub.repos = REPOS | {"org/new": {"README.md": readme, file: data}}


@pytest.mark.parametrize(
    ("file", "data", "settings"),
    [
        ("a.csv", b"a;b;c,x\ntext,kind\n", {"column_names": ["text", "kind"]}),
        (
            "a.csv",
            b"made by hand\na|b\nx,y|z\n",
            {"names": ["text", "kind"], "header": 0, "sep": "|", "skiprows": 1},
        ),
        ("a.tsv", b'"a\tb\nc\td\n', {"header": None, "quoting": 3}),
        ("a.csv", "text\ncafé\n".encode("cp1252"), {"encoding": "cp1252"}),
        (
            "a.json",
            json.dumps({"v": 1.5, "x": {"data": []}, "data": NUMBERS}).encode(),
            {"field": "data"},
        ),
        ("a.json", b'{"data": ["a", "b"]}', {"field": "data"}),
        ("a.parquet", parquet(NUMBERS), {"filters": [["n", ">", 70]], "columns": ["text"]}),
        ("a.txt", TEXT, {}),
        ("a.txt", TEXT, {"keep_linebreaks": True}),
        ("a.txt", TEXT, {"sample_by": "paragraph"}),
        ("a.txt", TEXT, {"sample_by": "document"}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_a_readme_gives_the_rows_that_datasets_gives(hub, file, data, settings):
    add_set(hub, file, data, **settings)
    loaded = datasets.load_dataset("org/new", split="train", revision=COMMIT)
    expected = [row for row in loaded if row.get("text", "x").strip()]
    assert [row.values for row in training_sources(job_for("org/new"))[0].rows()] == expected


def test_a_readme_setting_that_cannot_be_followed_stops_the_job(hub):
    add_set(hub, "a.csv", b"text\n# note\na\n", comment="#")
    with pytest.raises(JobError, match=r"comment: '#'.*save_to_disk"):
        read("org/new")


def test_a_server_error_at_any_request_changes_nothing(hub, tmp_path, monkeypatch, capfd):
    add_set(hub, "a.csv", b"a,b\n", column_names=["text", "kind"])
    for number in itertools.count(1):
        monkeypatch.setenv("TITANLITE_CACHE", str(tmp_path / f"cache{number}"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / f"hub{number}"))
        HfFileSystem.clear_instance_cache()
        hub.requests, hub.is_down = 0, lambda path, number=number: hub.requests == number
        assert texts(take(corpus_for("org/new"), 1, 1)) == ["a"]
        if hub.requests < number:
            break
    assert number > 5
    assert "%|" not in capfd.readouterr().err  # No progress bar of the Hub client's.


def test_a_lasting_server_error_on_the_readme_is_not_called_a_bad_job(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "RETRY_BUSY_HUB", 0.01)
    hub.is_down = lambda path: "README" in path
    with pytest.raises(RunError, match="HTTP 503"):
        read("org/codes")


def test_a_clone_of_a_hub_set_has_its_subsets(tmp_path):
    for name, data in REPOS["org/web"].items():
        (tmp_path / "web" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "web" / name).write_bytes(data)
    assert (len(read("web")), len(read("web", data=WEB))) == (3, 1000)


@pytest.mark.parametrize(("dataset", "data"), [("c4", {}), ("org/web", WEB)])
def test_drops_and_rate_limits_change_no_batch_and_show_no_token(hub, caplog, dataset, data):
    corpus = corpus_for(dataset, data=data)
    expected = global_batches(corpus, 40, 8)
    hub.ranges.clear()
    hub.faults = [None, "drop", 429, *[503] * 10, None, "drop"]  # More than the client retries.
    assert global_batches(corpus, 40, 8) == expected
    assert not hub.faults
    assert len(set(hub.ranges[1:14])) == 1
    assert "trying again" in caplog.text
    assert "hf_secret" not in caplog.text


@pytest.mark.parametrize(("dataset", "data"), [("c4", {}), ("org/web", WEB)])
def test_a_mirror_that_ignores_ranges_changes_no_batch(hub, dataset, data):
    corpus = corpus_for(dataset, data=data)
    expected = global_batches(corpus, 40, 8)
    hub.ranges.clear()
    hub.faults = ["whole"] * 1000
    assert global_batches(corpus, 40, 8) == expected
    assert any(start for _, start in hub.ranges)


def test_a_lasting_fault_is_reported_before_the_other_ranks_give_up(hub, monkeypatch):
    corpus = corpus_for("c4", comm={"init_timeout_seconds": 600})
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(hub_module, "time", clock)
    hub.faults = [503] * 1000
    with pytest.raises(RunError, match=r"comm\.init_timeout_seconds"):
        take(corpus, 40, 8)
    assert 450 < clock.now < 600


def test_a_resumed_parquet_stream_fetches_no_earlier_row_group(hub):
    corpus = corpus_for("org/web", data=WEB)
    unbroken = global_batches(corpus, 36, 8)
    data = REPOS["org/web"]["sample/10BT/000.parquet"]
    position = unbroken[30][1]
    group = position["set 0, lane 0"]["place"][3] // 50
    start = (
        pq.ParquetFile(io.BytesIO(data)).metadata.row_group(group).column(0).dictionary_page_offset
    )
    hub.ranges.clear()
    assert global_batches(corpus, 5, 8, position=position) == unbroken[31:]
    after_footer = hub.ranges[1:]
    assert group > 5
    assert min(first for _, first in after_footer) == start


def test_a_prepared_stream_runs_with_no_network_and_no_further(hub, tmp_path, monkeypatch):
    (tmp_path / "job.toml").write_text(
        'model = {name = "llama3", flavor = "debugmodel"}\nvalidation.dataset = "c4_validation"\n'
        'training = {dataset = "c4", seq_len = 64, steps = 12, global_batch_size = 4}\n'
    )
    monkeypatch.setattr("titanlite.cli.set_up_logging", lambda *_, **__: None)
    validation = {"dataset": "c4_validation"}
    expected = global_batches(corpus_for("c4"), 12, 4)
    assert cli.main(["prepare", "job.toml"]) == 0
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    corpus = corpus_for("c4", validation=validation)
    assert global_batches(corpus, 12, 4, ranks=2) == expected
    assert len(texts(corpus.validation_batches(4, 0, 1))) == 30
    with pytest.raises(RunError, match="titanlite prepare"):
        take(corpus, 40, 4)


@pytest.mark.parametrize(
    ("dataset", "data", "message"),
    [
        ("org/missing", {}, "Check the spelling"),
        ("org/gated", {}, "gated"),
        ("org/script", {}, "scripts are no longer supported"),
        ("org/codes", {"revision": "v9"}, "no such revision"),
        ("org/codes", {"split": "dev"}, 'no split "dev": its splits are train, test'),
        ("org/web", {"subset": "sample"}, "data.subset.*sample-10BT"),
        ("allenai/c4", {}, "(?s)data.subset.*realnewslike"),
    ],
)
def test_a_wrong_name_gets_a_short_message(dataset, data, message):
    with pytest.raises(JobError, match=message):
        read(dataset, data=data)


def test_a_hub_that_was_never_reached_is_reported(hub):
    hub.stop()
    with pytest.raises(JobError, match="out of reach"):
        read("org/codes")
