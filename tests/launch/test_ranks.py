import os
import socket

import pytest

from titanlite.errors import JobError
from titanlite.launch import interfaces
from titanlite.launch.ranks import (
    Rank,
    find_rank,
    rank_variables,
    started_as_rank,
    thread_variables,
)

BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_GTIDS=0"
SRUN = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NTASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1 "
    "SLURM_GTIDS=4,5,6,7 SLURM_STEP_NODELIST=gpu[07-08]"
)
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=8 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=4"
)
RANK_5_OF_8 = {
    "torchrun": "RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4",
    "a container's hook under srun": f"{SRUN} RANK=5 LOCAL_RANK=1 WORLD_SIZE=8",
    "a wrapper under Open MPI": f"{OPEN_MPI} RANK=5 LOCAL_RANK=1 WORLD_SIZE=8",
    "srun": SRUN,
    "srun --mpi=pmi2": f"{SRUN} PMI_RANK=5 PMI_SIZE=8",
    "srun --pty": f"{SRUN} SLURM_PTY_PORT=1 SLURM_TASK_PID=own",
    "Open MPI": OPEN_MPI,
    "Open MPI in a Slurm job": f"{SRUN} SLURM_PROCID=1 SLURM_NTASKS=2 {OPEN_MPI}",
    "MPICH": "PMI_RANK=5 MPI_LOCALRANKID=1 PMI_SIZE=8 MPI_LOCALNRANKS=4",
    "PALS": "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PMI_SIZE=8 PALS_LOCAL_SIZE=4",
}


@pytest.fixture(autouse=True)
def _own_address(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "192.0.2.1")


def set_variables(text):
    os.environ["PATH"] = ""  # no scontrol: the names here are of no real cluster
    text = text.replace("=own", f"={os.getpid()}")
    os.environ.update(word.split("=") for word in text.split())


@pytest.mark.parametrize("launcher", RANK_5_OF_8)
def test_each_launchers_variables_give_the_same_rank(launcher):
    set_variables(f"{RANK_5_OF_8[launcher]} MASTER_ADDR=first MASTER_PORT=1234")
    method = "env://" if "RANK" in os.environ else "tcp://first:1234"
    assert find_rank() == Rank(5, 1, 8, 4, method)
    assert rank_variables(find_rank()) == {
        "RANK": "5",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "8",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "first",
        "MASTER_PORT": "1234",
    }


@pytest.mark.parametrize(
    "variables",
    [
        "",
        BATCH_SCRIPT,
        f"{BATCH_SCRIPT} SLURM_STEP_ID=4294967290",  # the shell of salloc
        f"{BATCH_SCRIPT} SLURM_STEP_ID=0 SLURM_PTY_PORT=1 SLURM_TASK_PID=1",  # srun --pty bash
        f"{BATCH_SCRIPT} SLURM_STEP_ID=0 SLURM_NTASKS=1",
    ],
)
def test_a_shell_or_a_single_task_is_no_rank(variables):
    set_variables(variables)
    assert not started_as_rank()
    assert find_rank() == Rank(0, 0, 1, 1)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[007-009,012],cpu1", "gpu007"), ("r[1,3]n[01-04]-ib", "r1n01-ib")],
)
def test_ranks_meet_on_the_first_node_of_the_list(nodes, first):
    set_variables(f"{SRUN} SLURM_STEP_NODELIST={nodes}")
    assert find_rank().init_method.startswith(f"tcp://{first}:")


def test_the_port_is_the_same_for_a_steps_ranks_and_differs_between_steps():
    methods = []
    for change in ("", "SLURM_PROCID=6", "SLURM_STEP_ID=1", "SLURM_JOB_ID=8"):
        set_variables(f"{SRUN} {change}")
        methods.append(find_rank().init_method)
    assert methods[0] == methods[1]
    assert len(set(methods)) == 3


def test_pbs_gives_the_first_node_and_the_world_size(tmp_path):
    (tmp_path / "nodes").write_text("x1\nx1\nx2\nx2\n")
    set_variables("PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 MASTER_PORT=1234")
    os.environ["PBS_NODEFILE"] = str(tmp_path / "nodes")
    assert find_rank() == Rank(5, 1, 8, 4, "tcp://x1:1234")


def test_mpi_over_unknown_machines_asks_for_the_address():
    set_variables(OPEN_MPI)
    with pytest.raises(JobError, match="Set MASTER_ADDR"):
        find_rank()


def test_one_machines_ranks_talk_on_loopback_unless_the_user_chose():
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ["NCCL_SOCKET_IFNAME"] = "ib0"
    variables = rank_variables(Rank(0, 0, 2, 2))
    assert variables["MASTER_ADDR"] == "127.0.0.1"
    assert variables["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")
    assert variables["NCCL_SOCKET_IFNAME"] == "ib0"


def test_ranks_that_may_be_on_several_machines_must_say_how_many_are_here():
    set_variables("RANK=1 LOCAL_RANK=1 WORLD_SIZE=8 MASTER_ADDR=first MASTER_PORT=1234")
    with pytest.raises(JobError, match="LOCAL_WORLD_SIZE"):
        find_rank()


def test_gloo_takes_the_default_route_where_the_host_name_means_loopback(monkeypatch, tmp_path):
    (tmp_path / "route").write_text("Iface\tDestination\nib0\t0000000A\neth1\t00000000\n")
    monkeypatch.setattr(interfaces, "ROUTES", tmp_path / "route")
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "127.0.1.1")
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    set_variables(SRUN)
    assert rank_variables(find_rank())["GLOO_SOCKET_IFNAME"] == "eth1"


@pytest.mark.parametrize(
    ("variables", "allowed", "threads"),
    [("", 64, "16"), ("", 8, "2"), ("", 2, "1"), (OPEN_MPI, 64, "16"), (OPEN_MPI, 8, "8")],
)
def test_the_cores_are_split_among_the_ranks_once(monkeypatch, variables, allowed, threads):
    set_variables(variables)
    os.environ.pop("OMP_NUM_THREADS", None)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    assert thread_variables(Rank(0, 0, 4, 4)) == {"OMP_NUM_THREADS": threads}
    os.environ["OMP_NUM_THREADS"] = "3"
    assert thread_variables(Rank(0, 0, 4, 4)) == {}


def test_torchruns_ranks_on_one_machine_meet_in_a_file_and_not_in_its_open_store(tmp_path):
    set_variables("RANK=1 LOCAL_RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2")
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    os.environ["TORCHELASTIC_ERROR_FILE"] = str(tmp_path / "attempt_0" / "1" / "error.json")
    assert find_rank().init_method == (tmp_path / "attempt_0" / "store").as_uri()
