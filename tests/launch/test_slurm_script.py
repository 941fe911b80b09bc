"""The decisions of the Slurm script, with stand-ins for the commands of Slurm."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.launch.processes import finish

STAND_INS = {
    "srun": 'printf "%s\\n" "$@" > srun-arguments; exit "$STATUS"',
    "scontrol": 'if [ "$1" = requeue ]; then touch requeued; else echo "$JOB_RECORD"; fi',
}


@pytest.fixture
def run_script(start, tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    spooled = shutil.copy(ROOT / "multinode_trainer.slurm", tmp_path / "slurm_script")
    os.environ["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ.update(SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="2", SLURM_CPUS_ON_NODE="32")

    def run_script(status, record, *overrides, **variables):
        record = f"JobId=7\n   {record}\n   Command={ROOT}/multinode_trainer.slurm"
        script = start("bash", spooled, *overrides, STATUS=status, JOB_RECORD=record, **variables)
        return finish(script)

    return run_script


@pytest.mark.parametrize(
    ("status", "state", "reason", "preempted", "requeued"),
    [
        pytest.param(75, "RUNNING", "None", "None", True, id="warned"),
        pytest.param(75, "COMPLETING", "TimeLimit", "None", True, id="out of time"),
        pytest.param(75, "COMPLETING", "None", "2027-01-02T10:00:00", True, id="preempted"),
        pytest.param(75, "COMPLETING", "None", "None", False, id="cancelled"),
        pytest.param(0, "RUNNING", "None", "None", False, id="done"),
        pytest.param(2, "RUNNING", "None", "None", False, id="a bad job"),
        pytest.param(1, "COMPLETING", "TimeLimit", "None", False, id="checkpoints off"),
        pytest.param(138, "RUNNING", "None", "None", False, id="warned before any step"),
    ],
)
def test_only_a_run_that_saved_and_was_not_cancelled_is_requeued(
    run_script, tmp_path, status, state, reason, preempted, requeued
):
    record = (
        f"JobState={state} Reason={reason}\n   PreemptEligibleTime=2027 PreemptTime={preempted}"
    )
    assert run_script(status, record, SLURM_NTASKS=2)[0] == status
    assert (tmp_path / "requeued").exists() == requeued


def test_each_device_gets_a_task_with_its_share_of_the_cores(run_script, tmp_path):
    assert run_script(0, "", "--job.description", "two words", NGPU=8) == (0, "")
    arguments = (tmp_path / "srun-arguments").read_text().splitlines()
    assert {"--ntasks-per-node=8", "--ntasks=16", "--cpus-per-task=4"} <= set(arguments)
    job = f"{ROOT}/train_configs/debug_model.toml"
    assert arguments[-4:] == ["--job.config_file", job, "--job.description", "two words"]


def test_a_mistyped_key_ends_the_job_before_srun(run_script, tmp_path):
    status, output = run_script(0, "", "--training.stepz", "3")
    assert status == 2
    assert "training.steps" in output
    assert not (tmp_path / "srun-arguments").exists()


def test_tasks_see_all_gpus_of_their_node(run_script, tmp_path):
    assert run_script(0, "", SLURM_NTASKS=2, SLURM_GPUS_PER_TASK=1)[0] == 0
    assert "--gpu-bind=none" in (tmp_path / "srun-arguments").read_text().splitlines()
