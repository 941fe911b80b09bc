"""Tokenizing in several processes gives what one gives, and leaves none of them behind."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.data.numbered import corpus_for, documents, exchanges, global_batches, write_rows
from titanlite.data import tokens
from titanlite.data.workers import MAX_PENDING_CHARACTERS, map_in_order
from titanlite.errors import JobError, RunError


def in_processes(monkeypatch, cache):
    monkeypatch.setenv("TITANLITE_CACHE", str(cache))
    monkeypatch.setattr(tokens, "CHUNK_ROWS", 7)
    monkeypatch.setattr(tokens, "process_count", lambda size: 2)


def test_processes_give_the_batches_that_one_gives(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", documents(50) + exchanges(range(40)))
    alone = corpus_for(path)
    in_processes(monkeypatch, tmp_path / "cache")
    spread = corpus_for(path)
    assert spread.fingerprint == alone.fingerprint
    assert global_batches(spread, 10, 4) == global_batches(alone, 10, 4)


def test_a_process_names_the_first_bad_row(tmp_path, monkeypatch):
    in_processes(monkeypatch, tmp_path / "cache")
    path = write_rows(tmp_path / "a.jsonl", [*documents(20), {"other": 1}] * 2)
    with pytest.raises(JobError, match=r"a.jsonl, line 21: the columns 'other'"):
        corpus_for(path)


def test_huge_items_are_not_read_ahead():
    sizes = iter([MAX_PENDING_CHARACTERS + 1, 1, 2])
    assert next(map_in_order(abs, sizes, abs, processes=0)) == MAX_PENDING_CHARACTERS + 1
    assert list(sizes) == [1, 2]


def test_a_process_that_dies_is_reported():
    with pytest.raises(RunError, match="killed"):
        list(map_in_order(os._exit, iter([1]), abs, processes=1))


def test_no_process_outlives_a_parent_that_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = """
import itertools, os
from titanlite.data.workers import map_in_order
for _ in map_in_order(abs, itertools.count(), abs, processes=1):
    os.kill(os.getpid(), 9)
"""
    # The output ends only when every process that inherited it has.
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=60
    )
    assert ended.returncode == -9
