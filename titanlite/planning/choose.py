"""The plan of a job on some hardware: the fastest choices that fit, written into the job."""

import math
from dataclasses import dataclass, replace
from typing import Any

from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.models.architecture import Architecture
from titanlite.planning.advice import advise
from titanlite.planning.hardware import Hardware
from titanlite.planning.layouts import DEGREES, Layout, check_layout
from titanlite.planning.length import global_batch_size
from titanlite.planning.memory import estimate_memory
from titanlite.planning.search import best_setup, fits, usable_gib, with_less_memory
from titanlite.planning.workload import Setup, Workload


@dataclass(frozen=True)
class Plan:
    job: Job
    """With the global batch and every key that depends on the hardware filled in."""
    choices: dict[str, Any]
    """The keys that were chosen for the hardware, by dotted name."""
    work: Workload
    setup: Setup
    asked: Job
    """The job as it was before planning."""

    @property
    def layout(self) -> Layout:
        return self.setup.layout

    @property
    def memory(self) -> dict[str, float]:
        """GiB by part, on each device."""
        return estimate_memory(self.work, self.setup)

    @property
    def memory_gib(self) -> float:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return fits(self.work, self.setup)

    def on(self, hardware: Hardware) -> "Plan":
        """Plan again for other hardware of the same kind, keeping the global batch."""
        work = replace(self.work, hardware=hardware)
        setup = best_setup(self._with_same_batch(work))
        return _written_out(self.asked, work, setup, self.job.training.global_batch_size)

    def smaller(self) -> "Plan | None":
        """The fastest plan that needs a tenth less memory, or else the one that needs least.

        It has the same global batch, so it gives the same results. None means that the job's own
        keys leave no way to need less.
        """
        setup = best_setup(self._with_same_batch(with_less_memory(self.work, self.setup)))
        plan = _written_out(self.asked, self.work, setup, self.job.training.global_batch_size)
        return plan if plan.memory_gib < self.memory_gib else None

    def _with_same_batch(self, work: Workload) -> Workload:
        batch = {"global_batch_size": self.job.training.global_batch_size}
        return replace(work, job=work.job.updated(training=batch))

    def advice(self) -> str:
        """The smallest changes that fit. If the plan does, it is taken to have run out anyway."""
        return (
            f"The estimate is {self.memory_gib:.1f} GiB on each device, where "
            f"{usable_gib(self.work):.1f} GiB are usable. {advise(self.work, self.setup)}"
        )


def make_plan(
    job: Job, architecture: Architecture, hardware: Hardware, rows_per_epoch: int | None = None
) -> Plan:
    """Keys that the job gives are kept. If nothing fits, the plan is the one that needs least."""
    check_layout(job.parallelism, architecture, hardware)
    on_accelerator = hardware.kind != "cpu"
    precision = "bfloat16" if on_accelerator and hardware.bfloat16 else "float32"
    planned = job.filled(
        training={"mixed_precision_param": precision},
        compile={"enable": hardware.kind in ("cuda", "neuron")},
    )
    work = Workload(planned, architecture, hardware, rows_per_epoch)
    setup = best_setup(work)
    tensor, seq_len = setup.layout.tensor, job.training.seq_len
    if (on_accelerator or planned.compile.enable) and setup.rows * seq_len % tensor:
        raise JobError(
            f"training.seq_len = {seq_len} is split over parallelism.tensor_parallel_degree = "
            f"{tensor} ranks. Use a multiple of that, such as {seq_len + -seq_len % tensor}."
        )
    rows = global_batch_size(job.training, setup.layout.data_parallel, rows_per_epoch)
    return _written_out(job, work, setup, rows)


def _written_out(asked: Job, work: Workload, setup: Setup, global_batch: int | None) -> Plan:
    planned = _with_setup(work, setup)
    choices = {
        f"{section}.{key}": value
        for section, keys in planned
        for key, value in keys
        if value != getattr(getattr(asked, section), key)
    }
    planned = planned.updated(training={"global_batch_size": global_batch})
    return Plan(planned, choices, work, setup, asked)


def _with_setup(work: Workload, setup: Setup) -> Job:
    layers = work.model.num_hidden_layers
    recomputation: dict[str, Any] = {"mode": "full" if setup.recomputed else "none"}
    if work.job.activation_checkpoint.mode:
        recomputation = {}
    elif setup.keeps_only_matmuls:
        recomputation = {"mode": "selective", "selective_ac_option": "op"}
    elif 0 < setup.recomputed < layers:
        budget = math.ceil(1000 * (layers - setup.recomputed) / layers) / 1000
        recomputation = {"mode": "memory_budget", "memory_budget": budget}
    return work.job.updated(
        parallelism=dict(zip(DEGREES, setup.layout, strict=True)),
        training={"local_batch_size": setup.rows},
        activation_checkpoint=recomputation,
    )
