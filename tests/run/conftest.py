import pytest

from tests.tiny import reference_model, write_examples


@pytest.fixture
def folder(tmp_path):
    """Holds a tiny Qwen3 and examples for it."""
    reference_model("qwen3", tmp_path / "model")
    write_examples(tmp_path / "data.jsonl")
    return tmp_path
