"""Runs a command on every device of this machine, or as the one rank that it was started as.

`launch/` knows about processes and schedulers. This module adds what depends on the device: how
many ranks to start, and the environment that they need.

`python -m titanlite.launcher --job.config_file JOB.toml` prints that number of ranks. The Slurm
script asks for it before it calls srun.
"""

import itertools
import logging
import os
import sys
from collections.abc import Callable, Sequence

from titanlite.backends.trainium.environment import neuron_environment
from titanlite.config.schema import Job
from titanlite.errors import RestartRanks
from titanlite.launch.malloc import ARENA_MAX, configure_malloc, use_huge_pages
from titanlite.launch.ranks import (
    RESTARTS,
    find_rank,
    rank_variables,
    requested_rank_count,
    shown_ranks,
    started_as_rank,
    thread_variables,
)
from titanlite.launch.slurm import refuse_one_node_of_many
from titanlite.launch.workers import reporting_to_launcher, run_workers
from titanlite.watch.console import console, set_up_logging

log = logging.getLogger(__name__)


def launch(job: Job, argv: Sequence[str], work: Callable[[], int | None]) -> int:
    """Have every rank call `work`, and return the exit status.

    A single rank runs in this process. With several, each one runs `titanlite *argv`, which must
    lead back to this call. Import torch inside `work`, so that it sees the rank's environment.
    """
    use_huge_pages()
    if not started_as_rank():
        command = [sys.executable, "-m", "titanlite", *argv]
        refuse_one_node_of_many(command)
        if (count := rank_count(job)) > 1:
            return _run_ranks(job, command, count)
    return run_as_rank(job, work)


def run_as_rank(job: Job, work: Callable[[], int | None]) -> int:
    """Call `work` in the environment that torch and the device's libraries expect of a rank."""
    rank = find_rank()
    set_up_logging(rank.rank, rank.rank in shown_ranks(), not job.metrics.disable_color_printing)
    neuron = neuron_environment(job, rank.nodes)
    os.environ.update(neuron)
    if "MALLOC_ARENA_MAX" in neuron:  # glibc read its variables when this process started.
        configure_malloc({ARENA_MAX: int(neuron["MALLOC_ARENA_MAX"])})
    if started_as_rank():
        os.environ.update(rank_variables(rank) | thread_variables(rank))
    return reporting_to_launcher(rank.rank, work)


def rank_count(job: Job) -> int:
    """`$NGPU` if it is set, else one rank for each accelerator, else one."""
    if count := requested_rank_count():
        return count
    from titanlite.backends.choose import count_devices

    return count_devices(job.job.device)


def _run_ranks(job: Job, command: list[str], count: int) -> int:
    restarts = itertools.count()
    while True:  # A rank asks for a restart only while there is a smaller plan to try.
        variables = neuron_environment(job, nodes=1) | {RESTARTS: str(next(restarts))}
        try:
            return run_workers(command, count, variables)
        except RestartRanks as request:
            log.warning("%s", request)
        finally:
            console.show_cursor()  # A rank that is killed while it draws a bar leaves it hidden.


if __name__ == "__main__":
    from titanlite.arguments import guarded, rank_main

    sys.exit(guarded(lambda: print(rank_count(rank_main()))))
