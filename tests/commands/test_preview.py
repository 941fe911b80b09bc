import json
import subprocess
import sys

import pytest

from titanlite.cli import main

JOB = """
[model]
name = "llama3"
flavor = "debugmodel"
[training]
dataset = "rows.jsonl"
"""
ROWS = [{"prompt": "[red]Q\x1b", "completion": "A:x:"}, {"text": "document"}]


@pytest.fixture
def preview(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text(JOB)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS) + "{bad")

    def run(*arguments):
        status = main(["preview", "job.toml", *arguments])
        return status, *capsys.readouterr()

    return run


def test_json_is_a_line_for_each_row_and_later_rows_are_not_read(preview):
    status, out, _ = preview("--rows", "2", "--json")
    document = [256, *b"document", 257]
    assert status == 0
    assert [json.loads(line) for line in out.splitlines()] == [
        {"input_ids": [256, *b"[red]Q\x1bA:x:", 257], "labels": [-100] * 8 + [*b"A:x:", 257]},
        {"input_ids": document, "labels": document},
    ]


def test_a_broken_row_is_reported_with_its_line(preview):
    status, out, err = preview("--rows", "3", "--json")
    assert (status, out) == (2, "")
    assert "rows.jsonl, line 3" in err


def test_trained_text_can_be_told_without_colour_and_data_stays_text(preview):
    _, out, _ = preview("--rows", "1")
    assert out.splitlines()[:2] == [
        "rows.jsonl, line 1: 13 tokens, 5 ⟦trained⟧",
        r"<|begin_of_text|>[red]Q\x1b⟦A:x:<|end_of_text|>⟧",
    ]


def test_a_long_conversation_is_cut_as_in_training_and_a_document_is_not(preview):
    short = ["--rows", "2", "--json", "--training.seq_len", "9"]
    _, out, _ = preview(*short, "--data.truncate")
    cut, document = map(json.loads, out.splitlines())
    assert (cut["labels"], len(document["labels"])) == ([-100] * 8 + [*b"A"], 10)
    _, out, err = preview(*short)
    assert len(json.loads(out.splitlines()[0])["labels"]) == 13
    assert "data.truncate" in err


def test_preview_imports_neither_torch_nor_datasets(preview):
    code = (
        "import sys; from titanlite.cli import main; "
        "assert main(['preview', 'job.toml', '--rows', '1']) == 0; "
        "assert not {'torch', 'datasets', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_file_name_cannot_steer_the_terminal_and_unread_rows_are_reported(preview, tmp_path):
    rows = [{"prompt": "a", "completion": ""}, {"prompt": "a", "completion": "b", "url": "c"}]
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "\x1b[2J.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, out, err = preview("--training.dataset", "set")
    assert (status, "\x1b" in out + err) == (0, False)
    assert r"\x1b[2J.jsonl, line 2: 4 tokens" in out
    assert "left out 1 row with no answer" in err
    assert "fields not read: 'url'" in err


def test_a_pair_is_shown_as_its_two_examples(preview, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Q", "chosen": "a", "rejected": "b"}')
    assert json.loads(preview("--json")[1]) == {
        name: {"input_ids": [256, ord("Q"), token, 257], "labels": [-100, -100, token, 257]}
        for name, token in (("chosen", ord("a")), ("rejected", ord("b")))
    }
    assert "rows.jsonl, line 1, rejected: 4 tokens, 2 ⟦trained⟧" in preview()[1]


def test_a_classifiers_text_is_shown_with_its_label(preview, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "ab", "label": "y"}\n{"text": "c", "label": 0}')
    options = "--objective.name", "classify", "--rows", "1"
    shown = json.loads(preview(*options, "--json")[1])
    assert shown == {"input_ids": [256, *b"ab"], "labels": [-100, -100, 1], "label": "y"}
    assert 'line 1: 3 tokens, 1 ⟦scored⟧, label "y"' in preview(*options)[1]
