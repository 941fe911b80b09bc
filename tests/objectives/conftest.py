import pytest

from tests.objectives.rows import write_inputs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has a cache of its own, so that no test finds another's reference values."""
    monkeypatch.setenv("TITANLITE_CACHE", str(tmp_path / "cache"))
    write_inputs(tmp_path)
    return tmp_path
