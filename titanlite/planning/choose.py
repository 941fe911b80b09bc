"""Makes a job's plan: the fastest strategy that fits the hardware, written into the job's keys."""

import math
from dataclasses import dataclass, replace
from typing import Any

from titanlite.backends.hardware import Hardware
from titanlite.config.schema import Job
from titanlite.data.prefixes import Sharing
from titanlite.errors import JobError
from titanlite.models.architecture import Architecture
from titanlite.planning.advice import advise
from titanlite.planning.layouts import DEGREES, Layout, check_layout
from titanlite.planning.length import global_batch_size
from titanlite.planning.memory import estimate_memory
from titanlite.planning.search import best_strategy, fits, usable_gib, with_less_memory
from titanlite.planning.workload import Strategy, Workload


@dataclass(frozen=True)
class Plan:
    job: Job
    """The job with its global batch and every key that depends on the hardware filled in."""
    choices: dict[str, Any]
    """The keys that were chosen for the hardware, by dotted name."""
    work: Workload
    strategy: Strategy
    asked: Job
    """The job as it was before planning."""
    global_batch_size: int

    @property
    def keys(self) -> dict[str, Any]:
        """Every key that a plan decides, by dotted name, whether or not the job left it open."""
        sections = ("parallelism", "activation_checkpoint", "compile")
        keys = {
            f"{name}.{key}": value for name in sections for key, value in getattr(self.job, name)
        }
        for key in ("global_batch_size", "local_batch_size", "mixed_precision_param"):
            keys[f"training.{key}"] = getattr(self.job.training, key)
        return keys

    @property
    def layout(self) -> Layout:
        return self.strategy.layout

    @property
    def memory(self) -> dict[str, float]:
        """The estimated GiB on each device, by what they hold."""
        return estimate_memory(self.work, self.strategy)

    @property
    def memory_gib(self) -> float:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return fits(self.work, self.strategy)

    def on(self, hardware: Hardware) -> "Plan":
        """Plan again for other hardware of the same kind, keeping the global batch."""
        work = replace(self.work, hardware=hardware)
        strategy = best_strategy(self._with_same_batch(work))
        return _as_plan(self.asked, work, strategy, self.global_batch_size)

    def smaller(self) -> "Plan | None":
        """The fastest plan that needs a tenth less memory, or else the smallest.

        It has the same global batch, so it gives the same results. None means that the job's own
        keys leave no smaller plan.
        """
        strategy = best_strategy(self._with_same_batch(with_less_memory(self.work, self.strategy)))
        plan = _as_plan(self.asked, self.work, strategy, self.global_batch_size)
        return plan if plan.memory_gib < self.memory_gib else None

    def _with_same_batch(self, work: Workload) -> Workload:
        batch = {"global_batch_size": self.global_batch_size}
        return replace(work, job=work.job.updated(training=batch))

    def sharing(self) -> str:
        """What shared prefixes save, in words; empty if that is next to nothing."""
        if (share := self.work.computed_fraction) > 0.99:
            return ""
        return f"examples share their starts, so about {share:.0%} of the tokens need computing"

    def advice(self) -> str:
        """How to make the job fit. For a plan that should fit but ran out, how to use less."""
        return (
            f"The estimate is {self.memory_gib:.1f} GiB on each device, where "
            f"{usable_gib(self.work):.1f} GiB are usable. {advise(self.work, self.strategy)}"
        )


def make_plan(
    job: Job,
    architecture: Architecture,
    hardware: Hardware,
    sequences_per_epoch: int | None = None,
    sharing: Sharing = Sharing(),  # noqa: B008
) -> Plan:
    """Keys that the job sets are kept. If nothing fits, the plan needs as little as it can."""
    check_layout(job.parallelism, architecture, hardware)
    on_accelerator = hardware.kind != "cpu"
    precision = "bfloat16" if on_accelerator and hardware.bfloat16 else "float32"
    planned = job.filled(
        training={"mixed_precision_param": precision},
        compile={"enable": hardware.kind in ("cuda", "neuron")},
    )
    computed = 1.0  # A CPU that compiles, and Trainium, have no attention for shared prefixes.
    if hardware.kind == "cuda":
        computed = sharing.with_fixed_shapes
    elif hardware.kind == "cpu" and not planned.compile.enable:
        computed = sharing.distinct
    work = Workload(planned, architecture, hardware, sequences_per_epoch, computed)
    strategy = best_strategy(work)
    tensor, seq_len = strategy.layout.tensor, job.training.seq_len
    if (on_accelerator or planned.compile.enable) and strategy.micro_batch_size * seq_len % tensor:
        raise JobError(
            f"training.seq_len = {seq_len} is split over parallelism.tensor_parallel_degree = "
            f"{tensor} ranks. Use a multiple of that, such as {seq_len + -seq_len % tensor}."
        )
    batch = global_batch_size(job.training, strategy.layout.data_parallel, sequences_per_epoch)
    return _as_plan(job, work, strategy, batch)


def _as_plan(asked: Job, work: Workload, strategy: Strategy, global_batch: int) -> Plan:
    planned = _with_strategy(work, strategy)
    choices = {
        f"{section}.{key}": value
        for section, keys in planned
        for key, value in keys
        if value != getattr(getattr(asked, section), key)
    }
    planned = planned.updated(training={"global_batch_size": global_batch})
    return Plan(planned, choices, work, strategy, asked, global_batch)


def _with_strategy(work: Workload, strategy: Strategy) -> Job:
    layers = work.model.num_hidden_layers
    recomputation: dict[str, Any] = {"mode": "full" if strategy.recomputed else "none"}
    if work.job.activation_checkpoint.mode:
        recomputation = {}
    elif strategy.keeps_only_matmuls:
        recomputation = {"mode": "selective", "selective_ac_option": "op"}
    elif 0 < strategy.recomputed < layers:
        budget = math.ceil(1000 * (layers - strategy.recomputed) / layers) / 1000
        recomputation = {"mode": "memory_budget", "memory_budget": budget}
    return work.job.updated(
        parallelism=dict(zip(DEGREES, strategy.layout, strict=True)),
        training={"local_batch_size": strategy.micro_batch_size},
        activation_checkpoint=recomputation,
    )
