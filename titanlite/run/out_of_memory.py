"""Going on with a smaller plan when a run is out of memory before its first update.

A process that runs alone drops its model and builds it again. With several ranks, the others may
be waiting in a collective that the failed rank will never join, and only ending their processes
frees them safely. Our launcher then starts every rank again. Under torchrun or srun, where we
cannot do that, the run stops and names the setting that gives the smaller plan.
"""

import gc
import logging
import os

import torch

from titanlite.errors import RestartRanks
from titanlite.launch.ranks import RESTARTS
from titanlite.planning.choose import Plan

log = logging.getLogger(__name__)

# From a CPU's allocator, from NCCL or the CUDA driver, and from cuBLAS or cuDNN.
MESSAGES = ("can't allocate memory", "out of memory", "ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in MESSAGES)


def fallback_plan(plan: Plan) -> Plan | None:
    """The plan to try next, or None if the run must stop. It may raise `RestartRanks`."""
    hardware = plan.work.hardware
    if hardware.kind not in ("cuda", "cpu"):
        return None  # On Trainium, another plan would take many minutes to compile.
    if (smaller := plan.smaller()) is None:
        return None
    message = (
        f"The device ran out of memory with a plan estimated at {plan.memory_gib:.3g} GiB. "
        f"Trying one of {smaller.memory_gib:.3g} GiB, with the same global batch."
    )
    if hardware.count == 1:
        log.warning("%s", message)
        return smaller
    if RESTARTS in os.environ:
        raise RestartRanks(message) from None
    return None


def after_restarts(plan: Plan) -> Plan:
    """Each time that our launcher has restarted the ranks, they take the next smaller plan."""
    for _ in range(int(os.environ.get(RESTARTS, 0))):
        plan = plan.smaller() or plan
    return plan


def release_memory() -> None:
    """Free a `Trainer` that nothing refers to any more, and its compiled graphs."""
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()  # The metrics should show the new plan's peak.
