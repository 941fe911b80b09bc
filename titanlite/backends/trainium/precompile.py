"""Compiling a job's graphs without running them, using each stack's own tool."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from titanlite.backends.trainium.checks import COMPILE_ONLY
from titanlite.backends.trainium.compiler import failure, failure_logs
from titanlite.backends.trainium.detect import neuron_stack
from titanlite.backends.trainium.environment import neuron_environment
from titanlite.config.schema import Job
from titanlite.launch.ranks import started_as_rank

TOOL = "neuron_parallel_compile"


def precompile(job: Job, argv: Sequence[str], run_trial_steps: Callable[[], int]) -> int:
    """Call `run_trial_steps` and return the exit status. `titanlite *argv` must do the same.

    On Trainium the steps' graphs are compiled but not run, so their numbers mean nothing.
    """
    stack = neuron_stack(job.job.device)
    if stack == "neuron":
        os.environ.setdefault(COMPILE_ONLY["neuron"], "1")
    tool = shutil.which(TOOL, path=Path(sys.executable).parent) or shutil.which(TOOL)
    # The tool runs this same command to collect the graphs, then compiles them side by side. It
    # wraps a whole machine's ranks: those that srun starts compile each graph as they reach it.
    collecting = os.environ.get(COMPILE_ONLY["xla"]) == "1"
    if stack != "xla" or not tool or collecting or started_as_rank():
        return run_trial_steps()
    os.environ.update(neuron_environment(job, nodes=1))
    began = time.time()
    command = [tool, sys.executable, "-m", "titanlite", *argv]
    status = subprocess.run(command, stdout=sys.stderr).returncode
    if logs := failure_logs(began):
        raise failure("", logs)
    return status
