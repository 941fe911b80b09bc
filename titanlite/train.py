"""The one training loop. `python -m titanlite.train --job.config_file JOB.toml` runs one rank."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from titanlite.cli import guarded, rank_main
from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.launch.signals import STOPPED, StopRequest
from titanlite.launcher import run_as_rank
from titanlite.optimizers.schedule import learning_rate
from titanlite.watch.console import set_up_logging
from titanlite.watch.monitor import Monitor

if TYPE_CHECKING:  # torch is imported only once the job file has been found sound.
    from titanlite.data.batch import Batch
    from titanlite.devices import Device
    from titanlite.training.run import Run
    from titanlite.training.trainer import Trainer

log = logging.getLogger("titanlite.train")


def train(job: Job) -> int:
    """Train as one rank, from the folder's latest checkpoint if any. Returns the exit status."""
    from titanlite.training.out_of_memory import fallback_plan, release_memory
    from titanlite.training.run import claimed
    from titanlite.training.setup import on_device

    with on_device(job) as (setup, device), claimed(setup) as run:
        if run.finished:
            log.info("%s has finished, at step %d.", job.job.dump_folder, run.progress.step)
            run.hand_back()
            return 0
        start, stop = run.progress.step, StopRequest()
        while True:
            run.peers.on_leader(run.announce)
            try:
                return _train_with_plan(run, device, stop)
            except Exception as error:
                # Before the first update, nothing is lost by starting again with a smaller plan.
                if run.progress.step > start or not (smaller := fallback_plan(setup.plan, error)):
                    raise
            release_memory()  # Only here has the error let go of the tensors in its traceback.
            setup.switch_to(smaller, device)
            run.job = setup.job


def _train_with_plan(run: "Run", device: "Device", stop: StopRequest) -> int:
    from titanlite.training.trainer import Trainer

    job, trainer = run.job, Trainer(run.setup.inputs, device)
    trainer.load(run.saved, with_optimizer=True)
    if device.kind == "cuda":
        trainer.engine.state()  # Allocate the moments now, so that step 1 needs as much as any.
    with stop:
        fault = _loop(run, trainer, stop)
        if run.finished:
            run.hand_back()
            return 0
        run.save(trainer, None, last=True)
        run.checkpoints.wait()
        kept = "The same command goes on." if job.checkpoint.enable else "Checkpoints are off."
        log.info("Stopped at step %d. %s", run.progress.step, kept)
        if fault := next(filter(None, run.peers.gather(fault)), None):
            raise fault
        return STOPPED if job.checkpoint.enable else 1


def _loop(run: "Run", trainer: "Trainer", stop: StopRequest) -> JobError | None:
    """Take steps until the last, a signal to any rank, or a fault in the data, which it gives."""
    from titanlite.training.history import History
    from titanlite.watch.profiling import profiled

    job, corpus, device, progress = run.job, run.setup.corpus, trainer.device, run.progress
    start, steps = progress.step, job.training.steps or 0
    my_rows = (job.training.global_batch_size or 0, trainer.mesh.data_rank, trainer.mesh.data_ranks)
    validate = partial(trainer.validate, corpus) if job.validation.enable else None

    with ExitStack() as stack:
        batches = corpus.batches(*my_rows, progress.position, give_up=lambda: stop.requested)
        stack.callback(batches.close)
        monitor = stack.enter_context(Monitor(job, start, steps)) if run.peers.leads else None
        profiler_step = stack.enter_context(
            profiled(job.profiling, job.job.dump_folder, device.rank.rank, start)
        )
        history = History(progress, device, run.setup.plan.work.hardware, monitor)
        if start == 0:
            history.catch_up(validate)

        for step in range(start + 1, steps + 1):
            batch, fault = _next_batch(batches)
            # The hosts meet here, so that a rank with slow data times no device's collective out.
            if run.peers.any(not batch or (stop.requested and step > start + 1)) or not batch:
                break
            lr = learning_rate(job.optimizer.lr or 0.0, job.lr_scheduler, steps, step)
            history.add(step, lr, trainer.train_step(batch, step, lr))
            progress.step, progress.position = step, batch.position
            profiler_step()

            validation_loss = None
            if validate and (step % (job.validation.freq or steps) == 0 or step == steps):
                validation_loss = history.catch_up(validate)
            due = step % job.checkpoint.interval == 0 or step == steps
            if due or run.checkpoints.is_best(validation_loss):
                history.catch_up()
                run.save(trainer, validation_loss, last=run.finished)
            run.checkpoints.check()
            if not device.runs_ahead:
                history.catch_up()
            if step == start + 1:  # All is compiled, so a long wait now means a fault.
                device.set_timeouts(trainer.mesh, job.comm.train_timeout_seconds)
        history.catch_up()
    return fault


def _next_batch(batches: Iterator["Batch"]) -> tuple["Batch | None", JobError | None]:
    """A stream may fail, or be stopped while it waits for the network. No step is lost to that."""
    try:
        return next(batches, None), None
    except JobError as fault:
        return None, fault


def main() -> int:
    job = rank_main()
    return run_as_rank(job, partial(train, job))


if __name__ == "__main__":
    set_up_logging()
    sys.exit(guarded(main))
