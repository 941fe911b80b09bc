"""The job that trains: every key that depends on the model, the data or the hardware has a value.

A key that is still optional here means "none" when it is left out, as `validation.dataset` does.
"""

from typing import Any, Literal

from titanlite.config import schema
from titanlite.config.objectives import with_objective_defaults


class Training(schema.Training):
    steps: int
    global_batch_size: int
    local_batch_size: int
    mixed_precision_param: Literal["bfloat16", "float32"]


class Objective(schema.Objective):
    name: str


class Optimizer(schema.Optimizer):
    lr: float
    weight_decay: float


class Schedule(schema.Schedule):
    warmup_steps: int


class Validation(schema.Validation):
    enable: bool

    def is_due(self, step: int, last_step: int) -> bool:
        """A run validates before its first step, after its last, and every `freq` steps."""
        on_schedule = self.freq is not None and step % self.freq == 0
        return self.enable and (on_schedule or step in (0, last_step))


class Parallelism(schema.Parallelism):
    data_parallel_replicate_degree: int
    data_parallel_shard_degree: int
    tensor_parallel_degree: int


class ActivationCheckpoint(schema.ActivationCheckpoint):
    mode: Literal["none", "selective", "full", "memory_budget"]


class Compile(schema.Compile):
    enable: bool


class ResolvedJob(schema.Job):
    training: Training
    objective: Objective
    optimizer: Optimizer
    lr_scheduler: Schedule
    validation: Validation
    parallelism: Parallelism
    activation_checkpoint: ActivationCheckpoint
    compile: Compile


def resolve(job: schema.Job, keys: dict[str, Any]) -> ResolvedJob:
    """The job with `keys`, by dotted name, which must fill all that it has left open."""
    job = job.with_keys(keys)
    if job.objective.name is None:  # No rows were read, as for a benchmark on random tokens.
        job = with_objective_defaults(job, "next_token")
    sections = {name: dict(section) for name, section in job}
    return ResolvedJob.model_validate(sections)
