"""The cache follows the data's content and survives concurrent, killed and oversized builds."""

import itertools
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.conftest import ROOT
from tests.data.numbered import corpus_for, documents, job_for, take, texts, write_rows
from titanlite import cache as cache_module
from titanlite.data import cached_set, tokens
from titanlite.data.reading import sources
from titanlite.data.reading.files import DataFile
from titanlite.errors import RunError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TITANLITE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "a.jsonl", documents(30))


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


def test_a_second_start_reads_hashes_tokenizes_and_packs_nothing(path, monkeypatch):
    first = corpus_for(path)
    opened, packed = (
        counted(monkeypatch, DataFile, "open"),
        counted(monkeypatch, cached_set, "pack_tightly"),
    )
    second = corpus_for(path)
    assert (second.summary(), second.sequences_per_epoch) == (
        first.summary(),
        first.sequences_per_epoch,
    )
    assert opened == packed == []


def test_tokens_are_keyed_by_content_and_templates_not_by_path_or_row_length(
    path, tmp_path, monkeypatch
):
    builds = counted(monkeypatch, tokens, "write_tokens")
    fingerprint = corpus_for(path).fingerprint
    assert corpus_for(shutil.copy(path, tmp_path / "copy.jsonl"), 128).fingerprint == fingerprint
    assert len(builds) == 1
    assert corpus_for(path, data={"text": "> {{ text }}"}).fingerprint != fingerprint

    write_rows(tmp_path / "a.jsonl", documents(30, name="new"))  # The same size.
    os.utime(path, (1, 1))
    assert all(text.startswith("new") for text in texts(take(corpus_for(path), 2, 2)))


def test_another_tokenizer_gets_tokens_of_its_own(path, samples):
    from titanlite.data.corpus import open_corpus
    from titanlite.data.tokenizers.load import load_tokenizer

    tokenizer = load_tokenizer(str(samples / "tokenizers" / "m.model"))
    other = open_corpus(job_for(path), tokenizer, tokenizer.vocab_size)
    assert other.fingerprint != corpus_for(path).fingerprint


def test_ranks_that_start_together_tokenize_once(path, monkeypatch):
    builds = counted(monkeypatch, tokens, "write_tokens")
    with ThreadPoolExecutor(4) as pool:
        corpora = list(pool.map(corpus_for, [path] * 4))
    assert len(builds) == len({tuple(texts(take(corpus, 2, 2))) for corpus in corpora}) == 1


def test_a_rank_that_waits_shows_the_progress_of_the_one_that_builds(path, monkeypatch, caplog):
    def pause_until_shown(*_):
        deadline = time.monotonic() + 20
        while len(checks) == 2 and "% done" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)

    caplog.set_level(logging.INFO, "titanlite")
    monkeypatch.setattr("titanlite.cache.SECONDS_BETWEEN_REPORTS", 0.05)
    monkeypatch.setattr(tokens, "CHUNK_ROWS", 10)
    monkeypatch.setattr(tokens, "check_room", pause_until_shown)
    checks = counted(monkeypatch, tokens, "check_room")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(corpus_for, [path] * 2))
    assert re.search(r"preparing the same data: [23]\d% done", caplog.text)


def test_a_killed_build_leaves_nothing_that_is_used_and_needed_no_heavy_import(path, cache):
    script = f"""
import os, sys
from tests.data.numbered import corpus_for
from titanlite.data import tokens
tokens.CHUNK_ROWS = 5
heavy = {{"torch", "datasets", "pyarrow", "huggingface_hub"}}
tokens.check_room = lambda *_: os._exit(9 + len(heavy & set(sys.modules)))
corpus_for({path!r})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 9
    assert list(cache.glob("tokens/*.partial"))
    assert "30 examples" in corpus_for(path).summary()["Data"]
    assert not list(cache.glob("tokens/*.partial"))


@pytest.mark.parametrize("data", [{}, {"streaming": True}])
def test_a_damaged_entry_is_built_again(path, cache, caplog, monkeypatch, data):
    monkeypatch.setattr("titanlite.data.streamed_set.WINDOW_TOKENS", 0)
    expected = texts(take(corpus_for(path, data=data), 3, 4))
    damages = [
        lambda file, size: file.write_bytes(file.read_bytes()[: size // 2].ljust(size, b"\0")),
        lambda file, size: os.truncate(file, size // 2),
        lambda file, size: file.unlink(),
    ]
    files = sorted(cache.glob("*/*/*"))
    assert len(files) >= 3
    for file, damage in itertools.product(files, damages):
        caplog.clear()
        damage(file, file.stat().st_size)
        assert texts(take(corpus_for(path, data=data), 3, 4)) == expected
        assert "is damaged" in caplog.text


def test_a_large_cache_file_is_read_again_only_after_a_change(path, cache, monkeypatch):
    monkeypatch.setattr("titanlite.cache.ALWAYS_CHECKED_BYTES", 0)
    corpus_for(path)
    values = next(cache.glob("tokens/*/values"))
    reads, builds = (
        counted(monkeypatch, cache_module, "checksum"),
        counted(monkeypatch, tokens, "write_tokens"),
    )
    os.utime(values, (1, 1))  # As after copying the cache.
    corpus_for(path)
    corpus_for(path)
    assert (len(reads), len(builds)) == (1, 0)
    values.write_bytes(bytes(values.stat().st_size))
    corpus_for(path)
    assert len(builds) == 1


def test_a_file_edited_during_tokenizing_stops_the_job_and_is_not_cached(tmp_path, monkeypatch):
    write_rows(tmp_path / "set" / "a.jsonl", documents(30))
    second = tmp_path / "set" / "b.jsonl"
    write_rows(second, [{"text": "good"}])
    with monkeypatch.context() as patch:
        patch.setattr(tokens, "CHUNK_ROWS", 10)
        patch.setattr(tokens, "check_room", lambda *_: write_rows(second, [{"text": "bad"}] * 5))
        with pytest.raises(RunError, match=r"b\.jsonl was changed"):
            corpus_for(tmp_path / "set")
    write_rows(second, [{"text": "good"}])
    assert "31 examples" in corpus_for(tmp_path / "set").summary()["Data"]


def test_too_little_disk_stops_the_build_at_its_start(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(tokens, "CHUNK_ROWS", 100)
    monkeypatch.setattr(tokens, "free_bytes", lambda: 50_000)
    checks = counted(monkeypatch, tokens, "check_room")
    with pytest.raises(RunError, match=r"TITANLITE_CACHE.*data.streaming"):
        corpus_for(write_rows(tmp_path / "a.jsonl", documents(3000)))
    assert len(checks) == 1
    assert not list(cache.glob("tokens/*/*"))


def test_a_cache_that_cannot_be_written_names_the_variable(path, monkeypatch):
    monkeypatch.setenv("TITANLITE_CACHE", f"{path}/cache")
    with pytest.raises(RunError, match="TITANLITE_CACHE"):
        corpus_for(path)


def test_a_small_disk_never_turns_a_set_into_a_stream(path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(sources.Source, "size", 2**40)
    with pytest.raises(RunError, match=r"TITANLITE_CACHE.*data.streaming"):
        corpus_for(path)
