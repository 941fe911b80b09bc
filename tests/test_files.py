import os

import pytest

from titanlite import files
from titanlite.errors import JobError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{"name": "é"}', encoding=encoding)
    assert files.read_json(tmp_path / "a.json") == {"name": "é"}


@pytest.mark.parametrize("content", [None, b"{", b"[1]", b"\xff\xfe\xfd", b"[" * 200_000], ids=type)
def test_a_bad_json_file_is_named(tmp_path, content):
    if content:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(JobError, match=r"a\.json"):
        files.read_json(tmp_path / "a.json")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    files.write_text(tmp_path / "a", "old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        files.write_text(tmp_path / "a", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_folder_is_replaced_only_by_a_finished_draft(tmp_path):
    with files.writing_folder(tmp_path / "out") as draft:
        (draft / "old").touch()
    with pytest.raises(KeyError), files.writing_folder(tmp_path / "out") as draft:
        (draft / "new").touch()
        raise KeyError
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["old", "out"]
