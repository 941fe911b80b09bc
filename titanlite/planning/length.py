"""Chooses the global batch size and the number of steps.

Neither depends on the hardware, unless the job gives a local batch size and no global one.
"""

import logging
from collections.abc import Callable

from titanlite.config.schema import Job, Training
from titanlite.errors import JobError

log = logging.getLogger(__name__)

STEP_TOKENS = 65_536
FEWEST_STEPS = 100
WARMUP_SHARE = 0.03
VALIDATIONS = 10


def global_batch_size(
    training: Training, data_parallel: int, sequences_per_epoch: int | None
) -> int:
    """By default a step has about 65,536 tokens, or fewer if that gives under 100 steps."""
    if training.global_batch_size:
        return training.global_batch_size
    if training.local_batch_size:
        return training.local_batch_size * data_parallel
    batch = max(1, round(STEP_TOKENS / training.seq_len))
    if not sequences_per_epoch:
        return batch
    if training.epochs is None:
        return min(batch, sequences_per_epoch)
    most = max(1, int(sequences_per_epoch * training.epochs / FEWEST_STEPS))
    # A power of two splits evenly over the usual numbers of ranks.
    return batch if batch <= most else 1 << (most.bit_length() - 1)


def length_keys(
    job: Job, batch: int, sequences_per_epoch: int | None, steps_for: Callable[[int, float], int]
) -> dict[str, int]:
    """The steps, the warm-up and the steps between validations, for a global batch of `batch`.

    `sequences_per_epoch` is None for a stream. `steps_for(batch, epochs)` gives the number of
    steps that those epochs take.
    """
    steps, epochs = job.training.steps, job.training.epochs
    if epochs and sequences_per_epoch is not None:
        in_epochs = max(1, steps_for(batch, epochs))
        steps = min(steps or in_epochs, in_epochs)
    elif epochs and steps:
        log.warning("training.epochs has no effect: a stream's length is unknown.")
    if steps is None:
        raise JobError("The data is a stream, whose length is unknown. Set training.steps.")
    keys = {"training.global_batch_size": batch, "training.steps": steps}
    if job.lr_scheduler.warmup_steps is None:
        keys["lr_scheduler.warmup_steps"] = round(WARMUP_SHARE * job.lr_scheduler.length(steps))
    if job.validation.enable and job.validation.freq is None:
        keys["validation.freq"] = max(1, steps // VALIDATIONS)
    return keys
