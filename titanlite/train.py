"""The one training loop. `python -m titanlite.train --job.config_file JOB.toml` runs one rank."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.launch.signals import STOPPED, StopRequest
from titanlite.optimizers.schedule import learning_rate
from titanlite.watch.monitor import Monitor

if TYPE_CHECKING:  # torch is imported only once the job file has been checked.
    from titanlite.backends.device import Device
    from titanlite.data.batch import Batch
    from titanlite.run.run import Run
    from titanlite.run.trainer import Trainer

log = logging.getLogger("titanlite.train")


def train(job: Job) -> int:
    """Train as one rank, from the folder's latest checkpoint if any. Returns the exit status."""
    from titanlite.run.out_of_memory import fallback_plan, is_out_of_memory, release_memory
    from titanlite.run.run import claimed
    from titanlite.run.setup import on_device, out_of_memory_error

    with on_device(job) as (setup, device), claimed(setup, device.peers) as run:
        if run.finished:
            log.info("%s has finished, at step %d.", job.job.dump_folder, run.progress.step)
            run.export_final()
            return 0
        start, stop = run.progress.step, StopRequest()
        while True:
            run.peers.on_leader(run.announce)
            try:
                return _train_with_plan(run, device, stop)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                # Before the first update, nothing is lost by starting again with a smaller plan.
                plan = run.setup.plan
                if run.progress.step > start or not (smaller := fallback_plan(plan)):
                    raise out_of_memory_error(plan) from None
            release_memory()  # Only here has the error let go of the tensors in its traceback.
            run.setup = run.setup.with_plan(smaller)


def _train_with_plan(run: "Run", device: "Device", stop: StopRequest) -> int:
    from titanlite.run.score_reference import score_reference
    from titanlite.run.trainer import Trainer

    trainer = Trainer(run.setup.inputs, device)
    trainer.load(run.saved, with_optimizer=True)
    score_reference(trainer, run.setup, run.saved, run.progress.position)
    with stop:
        fault = _loop(run, trainer, stop)
        if run.finished:
            run.export_final()
            return 0
        run.save(trainer, None, last=True)
        run.checkpoints.wait()
        saves = run.job.checkpoint.enable
        advice = "Run the same command again to resume." if saves else "Checkpoints are off."
        log.info("Stopped at step %d. %s", run.progress.step, advice)
        if fault := next(filter(None, run.peers.gather(fault)), None):
            raise fault
        return STOPPED if saves else 1


def _loop(run: "Run", trainer: "Trainer", stop: StopRequest) -> JobError | None:
    """Take steps until the run has finished, any rank gets a signal, or the data has an error.

    That error is returned, so that the steps before it are saved.
    """
    from titanlite.run.metrics import Metrics
    from titanlite.watch.profiling import profiled

    job, corpus, device, progress = run.job, run.setup.corpus, trainer.device, run.progress
    start, steps = progress.step, job.training.steps

    with ExitStack() as stack:
        batches = corpus.batches(*trainer.share, progress.position, give_up=lambda: stop.requested)
        stack.enter_context(closing(batches))
        monitor = stack.enter_context(Monitor(job, start, steps)) if run.peers.leads else None
        profiler = profiled(job.profiling, job.job.dump_folder, device.rank.rank, start)
        profiler_step = stack.enter_context(profiler)
        hardware = run.setup.plan.work.hardware
        metrics = Metrics(job.metrics.log_freq, steps, progress, device, hardware, monitor)
        if start == 0 and job.validation.enable:
            metrics.log_with_validation({"step": 0}, trainer.validate(corpus))

        for step in range(start + 1, steps + 1):
            batch, fault = _next_batch(batches)
            # The hosts wait here for every rank's batch, so slow data cannot time a device out.
            if run.peers.any(not batch or (stop.requested and step > start + 1)) or not batch:
                break

            lr = learning_rate(job.optimizer.lr, job.lr_scheduler, steps, step)
            result = trainer.train_step(batch, step, lr)  # Forward, backward, clip and update.
            metrics.log_pending()  # The step before is read only now that this one is queued.
            metrics.add_pending(step, lr, result)
            progress.step, progress.position = step, batch.position
            profiler_step()

            validation_loss = None
            if job.validation.is_due(step, steps):
                record = metrics.read_pending()
                score = trainer.validate(corpus)
                metrics.log_with_validation(record, score)
                validation_loss = score.loss
                run.count_validation(score.loss)

            save_is_due = step % job.checkpoint.interval == 0 or run.finished
            if save_is_due or run.checkpoints.is_best(validation_loss):
                metrics.log_pending()
                run.save(trainer, validation_loss, last=run.finished)
            run.checkpoints.check()
            if run.is_out_of_patience:
                break

            if not device.runs_ahead:
                metrics.log_pending()
            if step == start + 1:  # Everything is compiled, so a long wait now means a fault.
                device.set_timeouts(trainer.mesh, job.comm.train_timeout_seconds)
        metrics.log_pending()
    return fault


def _next_batch(batches: Iterator["Batch"]) -> tuple["Batch | None", JobError | None]:
    """A stream may fail, or be stopped by a signal while it waits for the network."""
    try:
        return next(batches, None), None
    except JobError as fault:
        return None, fault


if __name__ == "__main__":
    from titanlite.arguments import guarded, rank_main
    from titanlite.launcher import run_as_rank
    from titanlite.watch.console import set_up_logging

    def main() -> int:
        job = rank_main()
        return run_as_rank(job, partial(train, job))

    set_up_logging()
    sys.exit(guarded(main))
