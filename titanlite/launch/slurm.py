"""What Slurm's variables say about the allocation that this process runs in."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from titanlite.errors import JobError

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The ids of the batch script's step, salloc's shell and the like.


def in_slurm_step() -> bool:
    """Whether srun started this process. A batch script has most of Slurm's variables too."""
    return 0 <= int(os.environ.get("SLURM_STEP_ID", -1)) < FIRST_SPECIAL_STEP


def first_slurm_node() -> str | None:
    """The address of the first node of this step or job, or None outside Slurm."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not nodes:
        return None
    name = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[07-09,12] gives gpu07.
    if not shutil.which("scontrol"):  # A container may not have it.
        return name
    # A node's name in Slurm need not be a host name.
    node = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True)
    found = re.search(r"NodeAddr=(\S+)", node.stdout)
    return found[1] if found else name


def refuse_one_node_of_many(command: Sequence[str]) -> None:
    """An salloc shell runs on one node, so ranks started from it would leave the others idle."""
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    if nodes > 1 and not in_slurm_step():
        counts = ("NGPU", "SLURM_NTASKS_PER_NODE", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE")
        tasks = next(filter(None, map(os.getenv, counts)), "1").rpartition(":")[2]  # As in h100:8.
        # NCCL needs each task to see the other GPUs of its node, which --gpus-per-task hides.
        unbound = " --gpu-bind=none" if "SLURM_GPUS_PER_TASK" in os.environ else ""
        raise JobError(
            f"This Slurm allocation has {nodes} nodes. To use them all, start one task for each "
            f"device with srun:\n    srun --ntasks-per-node={tasks}{unbound} {shlex.join(command)}"
        )
