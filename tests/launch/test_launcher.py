import os

import pytest

from titanlite import launcher
from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.launcher import launch


def test_a_single_rank_runs_in_this_process():
    os.environ["NGPU"] = "1"
    assert launch(Job(), ["train"], os.getpid) == os.getpid()


def test_a_rank_starts_no_others_and_finds_its_environment_set(monkeypatch):
    def neuron_environment(job, nodes):
        return {"NODES": str(nodes), "MALLOC_ARENA_MAX": "64"}

    monkeypatch.setattr(launcher, "neuron_environment", neuron_environment)
    os.environ.update(NGPU="8", MASTER_ADDR="first", PMI_RANK="3", PMI_SIZE="6")
    os.environ.update(MPI_LOCALRANKID="1", MPI_LOCALNRANKS="2")
    seen = {}
    assert launch(Job(), ["train"], lambda: seen.update(os.environ)) == 0
    assert (seen["RANK"], seen["WORLD_SIZE"], seen["NODES"]) == ("3", "6", "3")
    launcher.set_up_logging(rank=0)


@pytest.mark.parametrize("count", ["0", "-1", "two", "0,1"])
def test_a_bad_rank_count_is_named(count):
    os.environ["NGPU"] = count
    with pytest.raises(JobError, match=f"NGPU is '{count}'"):
        launch(Job(), ["train"], lambda: 0)


def test_a_shell_on_several_nodes_is_given_the_srun_line():
    os.environ.update(SLURM_JOB_NUM_NODES="2", SLURM_GPUS_PER_NODE="h100:8")
    with pytest.raises(JobError, match=r"srun --ntasks-per-node=8 .* titanlite train 'my job'$"):
        launch(Job(), ["train", "my job"], lambda: 0)
