"""How many CPU cores this process may use."""

import os
import sys


def allowed_cores() -> int:
    """Slurm and `taskset` can allow a process fewer cores than the machine has."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
