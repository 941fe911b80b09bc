"""The learning rate of each step, with torchtitan's meanings."""

import math

from titanlite.config.resolved import Schedule

_DECAYS = {
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def warmup_steps(schedule: Schedule, steps: int) -> int:
    return min(schedule.warmup_steps, schedule.length(steps))


def learning_rate(peak: float, schedule: Schedule, steps: int, step: int) -> float:
    """The rate at `step`, counted from 1.

    The decay reaches its floor one step after the last, so that no step has a rate of 0.
    """
    total = schedule.length(steps)
    warmup = warmup_steps(schedule, steps)
    if step <= warmup:
        return peak * step / warmup
    decay = total - warmup
    if schedule.decay_ratio is not None:
        decay = min(decay, round(total * schedule.decay_ratio))
    done = min(1, max(0, step - 1 - (total - decay)) / decay) if decay else 0
    floor = schedule.min_lr_factor
    return peak * (floor + (1 - floor) * _DECAYS[schedule.decay_type](done))
