"""A checkpoint that release 0.1.0 wrote, which every later release must go on from.

Never write `version_1/` again. A new format gets a folder of its own beside it.
"""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.run.checkpoints.test_resume import metrics
from tests.run.export.tiny import command, run
from titanlite.errors import JobError
from titanlite.run.checkpoints.catalog import Saved


@pytest.fixture(autouse=True)
def _stored_run(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)


def test_a_version_1_checkpoint_resumes_with_the_unbroken_runs_losses():
    assert run() == 0
    unbroken = json.loads(Path("unbroken.json").read_text())
    assert metrics("run") == pytest.approx(dict(enumerate(unbroken[3:], 4)), abs=1e-4)


def test_a_version_1_checkpoint_exports_the_weights_that_pytorch_reads_from_it():
    assert command("export", "--checkpoint.export_dtype=float32") == 0
    dcp_to_torch_save("run/checkpoint/step-3", "whole.pt")
    stored = {key: value for key, value in torch.load("whole.pt").items() if key[:6] == "model."}
    exported = load_file("run/export/model.safetensors")
    assert len(stored) == 11
    torch.testing.assert_close({f"model.{k}": v for k, v in exported.items()}, stored)


@pytest.fixture
def read_otherwise():
    """Makes the stored run one whose rows and tokenizer its release read differently."""
    saved = Saved.at("run/checkpoint/step-3")
    saved.progress["identity"] |= {"data": "other tokens", "tokenizer": "other rules"}
    saved.write_manifest(saved.path)


def test_a_run_whose_rows_now_read_differently_keeps_its_state_and_says_so(read_otherwise, capsys):
    assert command("train") == 0
    assert "reads the run's data and tokenizer differently" in capsys.readouterr().err
    unbroken = json.loads(Path("unbroken.json").read_text())
    assert metrics("run") == pytest.approx(dict(enumerate(unbroken[3:], 4)), abs=1e-4)


@pytest.mark.parametrize("change", ["edit", "--data.train_on=all"])
def test_an_upgrade_does_not_excuse_the_users_own_change_of_data(read_otherwise, change):
    if change == "edit":
        os.utime("rows.jsonl", (time.time() + 5,) * 2)
    cause = "newer than the checkpoint" if change == "edit" else "data.train_on: 'answers' there"
    with pytest.raises(JobError, match=f"(?s)training tokens differ.*{cause}"):
        run(*[change] * change.startswith("--"))


def test_a_run_whose_rows_read_the_same_gets_no_notice(capsys):
    assert command("train") == 0
    assert "CHANGELOG" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "notices"), [({"text": "a b"}, 0), ({"prompt": "a ", "completion": "b"}, 1)]
)
def test_a_version_1_stream_of_conversations_says_that_it_may_read_differently(
    row, notices, capsys
):
    shutil.rmtree("run")
    Path("rows.jsonl").write_text((json.dumps(row) + "\n") * 50)
    run("--data.streaming", "--training.steps=1")
    saved = Saved.at("run/checkpoint/step-1")
    del saved.progress["data_files"]  # Release 0.1.0 did not store it.
    saved.write_manifest(saved.path)
    capsys.readouterr()
    assert command("train", "--data.streaming", "--training.steps=2") == 0
    assert capsys.readouterr().err.count("may now give other tokens") == notices
