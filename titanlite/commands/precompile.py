"""Compile a job's graphs ahead of time, so that training starts quickly.

    titanlite precompile JOB.toml

It takes a few steps to fill the compile cache, and writes no weights and no metrics.
"""

import argparse
import logging
import time
from contextlib import closing
from itertools import islice

from titanlite.backends.trainium.precompile import precompile
from titanlite.config.schema import Job
from titanlite.launcher import launch

log = logging.getLogger(__name__)

STEPS = 2  # The first step may compile other graphs than the later ones.


def run(job: Job, args: argparse.Namespace) -> int:
    argv = ["precompile", args.job_file, *args.overrides]
    return precompile(job, argv, lambda: launch(job, argv, lambda: _take_steps(job)))


def _take_steps(job: Job) -> None:
    from titanlite.run.score_reference import score_batch
    from titanlite.run.setup import on_device
    from titanlite.run.trainer import Trainer

    with on_device(job.updated(checkpoint={"enable": False})) as (setup, device):
        if not device.fixed_shapes:
            log.info("This job compiles nothing here.")
            return
        began, job = time.perf_counter(), setup.job
        trainer = Trainer(setup.inputs, device)
        trainer.load(None)
        with closing(setup.corpus.batches(*trainer.share, None)) as batches:
            taken = list(islice(batches, STEPS))
        for batch in taken if trainer.objective.uses_reference else []:
            score_batch(trainer, batch)  # These values are not cached.
        for step, batch in enumerate(taken, 1):
            if job.validation.enable:
                trainer.evaluate([batch])
            trainer.train_step(batch, step, job.optimizer.lr)()
        log.info("Compiled every graph of the job in %.0f s.", time.perf_counter() - began)
