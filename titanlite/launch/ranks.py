"""Which rank this process is, according to its launcher's environment variables."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path

from titanlite.cores import allowed_cores
from titanlite.errors import JobError
from titanlite.launch.interfaces import interface_variables, is_loopback
from titanlite.launch.slurm import first_slurm_node, in_slurm_step

MEETING_FOLDER = "TITANLITE_MEETING_FOLDER"
"""Set by our own launcher: where its ranks find each other and leave their errors."""
RESTARTS = "TITANLITE_RESTARTS"
"""Set by our own launcher: how many times it has restarted the ranks of this command."""

# The variables for the rank, the local rank, the world size and the local world size. An mpiexec
# that runs inside a Slurm job passes on Slurm's variables too, so these are looked at first.
LAUNCHERS = {
    "torchrun": ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    "Open MPI": tuple(
        f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE")
    ),
    "MPICH": ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS"),
    "PALS": ("PALS_RANKID", "PALS_LOCAL_RANKID", "PMI_SIZE", "PALS_LOCAL_SIZE"),
}


@dataclass(frozen=True)
class Rank:
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    init_method: str = "env://"

    @property
    def nodes(self) -> int:
        return -(-self.world_size // self.local_world_size)


def find_rank() -> Rank:
    """This process's place in the job. A process that runs alone is rank 0 of 1."""
    place = _place()
    if place is None:
        return Rank()
    if not place[2]:
        raise JobError("The launcher gave no rank count. Set WORLD_SIZE, or PMI_SIZE under MPI.")
    if folder := os.environ.get(MEETING_FOLDER):
        return Rank(*place, Path(folder, "store").as_uri())
    report = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if place[2] == place[3] and torchrun_hosts_store() and report:
        # torchrun's own store listens on the network, so its ranks meet in its private folder for
        # this attempt instead. Each rank's error file is in a subfolder of that.
        return Rank(*place, (Path(report).absolute().parent.parent / "store").as_uri())
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ and "RANK" in os.environ:
        return Rank(*place)
    address, port = meeting_point(one_machine=place[2] == place[3])
    return Rank(*place, f"tcp://{address}:{port}")


def torchrun_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def started_as_rank() -> bool:
    return _place() is not None


def requested_rank_count() -> int | None:
    """`$NGPU`, the number of ranks to start on this machine."""
    text = os.environ.get("NGPU", "").strip()
    if text and (not text.isdecimal() or int(text) < 1):
        raise JobError(f"NGPU is {text!r}. Give the number of ranks to start, such as NGPU=2.")
    return int(text) if text else None


def shown_ranks() -> set[int]:
    """`$LOG_RANK`, the ranks whose messages are printed."""
    text = os.environ.get("LOG_RANK") or "0"
    try:
        return {int(rank) for rank in text.replace(",", " ").split()}
    except ValueError:
        raise JobError(f"LOG_RANK is {text!r}. Give ranks with commas between: 0,1") from None


def meeting_point(one_machine: bool) -> tuple[str, str]:
    """Rank 0's address and port. Every rank derives the same ones from its own environment."""
    # Two sruns in one job need different ports, so the step's id is part of the key. It is left out
    # under mpiexec, whose ranks may be in different steps.
    launch = ["PMIX_NAMESPACE", "PALS_APID", "PBS_JOBID", "SLURM_JOB_ID"]
    if not any(names[1] in os.environ for names in LAUNCHERS.values()):
        launch.append("SLURM_STEP_ID")
    key = " ".join(os.environ.get(name, "") for name in launch)
    port = 20000 + zlib.crc32(key.encode()) % 10000  # Below the kernel's ephemeral ports.
    address = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if one_machine else _first_node())
    return address, os.environ.get("MASTER_PORT") or str(port)


def rank_variables(rank: Rank) -> dict[str, str]:
    """torchrun's variables, which the XLA and Neuron libraries read whatever started the rank."""
    place = (rank.rank, rank.local_rank, rank.world_size, rank.local_world_size)
    address, port = meeting_point(one_machine=rank.nodes == 1)
    variables = dict(zip(LAUNCHERS["torchrun"], map(str, place), strict=True))
    variables |= {"MASTER_ADDR": address, "MASTER_PORT": port}
    return variables | interface_variables(one_machine=rank.nodes == 1 or is_loopback(address))


def thread_variables(rank: Rank) -> dict[str, str]:
    """Give a rank its share of the cores. Ranks that each use all cores run many times slower."""
    if "OMP_NUM_THREADS" in os.environ:
        return {}
    cores, allowed = os.cpu_count() or 1, allowed_cores()
    # srun and mpiexec may have bound this rank to its share already; our launcher has not.
    share = min(allowed, (cores if started_as_rank() else allowed) // rank.local_world_size)
    return {"OMP_NUM_THREADS": str(max(1, share))}


def _place() -> tuple[int, int, int, int] | None:
    """The rank, local rank, world size and local world size, or None if this is not a rank."""
    env = os.environ
    for rank, local_rank, world, local_world in LAUNCHERS.values():
        if rank in env and local_rank in env:
            local_size = int(env.get(local_world) or _ranks_here(env.get(world, "1")))
            size = int(env.get(world) or local_size * len(_pbs_nodes()))
            return int(env[rank]), int(env[local_rank]), size, local_size
    # A lone srun task is not a rank, and nor is a command typed into `srun --pty bash`. Both may
    # start ranks of their own.
    in_shell = "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid())
    if in_slurm_step() and not in_shell and (size := int(env.get("SLURM_NTASKS", 1))) > 1:
        return int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), size, _ranks_here(str(size))
    return None


def _ranks_here(world: str) -> int:
    """The local world size, where the launcher or a container's hook has not set it."""
    env = os.environ
    if "SLURM_GTIDS" in env and env.get("SLURM_NTASKS") == world:
        return env["SLURM_GTIDS"].count(",") + 1
    for *_, their_world, local_world in LAUNCHERS.values():
        if local_world in env and env.get(their_world) == world:
            return int(env[local_world])
    if world == "1" or is_loopback(env.get("MASTER_ADDR", "localhost")):
        return int(world)
    raise JobError("Set LOCAL_WORLD_SIZE to the number of ranks on each machine.")


def _first_node() -> str:
    if node := first_slurm_node():
        return node
    if hosts := _pbs_nodes():
        return hosts[0]
    raise JobError(
        "The ranks are on several machines. Set MASTER_ADDR, for all of them, to rank 0's host."
    )


def _pbs_nodes() -> list[str]:
    path = os.environ.get("PBS_NODEFILE")
    return list(dict.fromkeys(Path(path).read_text().split())) if path else []
