"""Train a job, or resume it, on every device of this machine.

    titanlite train job.toml --training.steps 100

Run the same command again to resume from the latest checkpoint. $NGPU sets the number of ranks, on
CPUs too, and $LOG_RANK sets the ranks whose messages are shown. Under torchrun, srun or mpiexec,
the command runs as one rank and starts no others.
"""

import argparse

from titanlite.config.schema import Job
from titanlite.launcher import launch


def run(job: Job, args: argparse.Namespace) -> int:
    def work() -> int:
        from titanlite.train import train

        return train(job)

    return launch(job, ["train", args.job_file, *args.overrides], work)
