"""Train a job, or resume it, on every device of this machine.

$NGPU sets the number of ranks, on CPUs too, and $LOG_RANK those whose messages are shown. Under
torchrun, srun or mpiexec it is one rank and starts no others.
"""

import argparse

from titanlite.config.schema import Job
from titanlite.launcher import launch


def run(job: Job, args: argparse.Namespace) -> int:
    def work() -> int:
        from titanlite.train import train

        return train(job)

    return launch(job, ["train", args.job_file, *args.overrides], work)
