"""What the estimates of memory and time are made from."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from titanlite.config.schema import Job
from titanlite.models.architecture import Architecture
from titanlite.parallel.roles import parameters
from titanlite.planning.hardware import Hardware
from titanlite.planning.layouts import Layout
from titanlite.planning.rates import Rates, sustained_rates


class Setup(NamedTuple):
    """The choices that change a step's memory and speed, but not its result."""

    layout: Layout
    rows: int
    """In one micro-batch."""
    micro_batches: int
    recomputed: int
    """Blocks that keep only their input."""
    keeps_only_matmuls: bool = False
    """`selective_ac_option = "op"`."""


@dataclass
class Count:
    """Parameters on one TP rank, before FSDP2 shards them."""

    trained: int = 0
    frozen: int = 0

    @property
    def all(self) -> int:
        return self.trained + self.frozen


class Sizes(NamedTuple):
    model: Count
    block: Count
    """The largest one."""
    root: Count
    """The embedding, the last norm and the head."""


@dataclass(frozen=True)
class Workload:
    job: Job
    """With the compute type and `compile.enable` filled in."""
    model: Architecture
    hardware: Hardware
    rows_per_epoch: int | None = None
    _sizes: dict[int, Sizes] = field(default_factory=dict, repr=False)

    @property
    def value_bytes(self) -> int:
        """Of the compute type."""
        return 2 if self.job.training.mixed_precision_param == "bfloat16" else 4

    @cached_property
    def rates(self) -> Rates:
        return sustained_rates(self.hardware, self.job.training.mixed_precision_param or "float32")

    def compiles(self, component: str) -> bool:
        settings = self.job.compile
        return self.hardware.kind == "xla" or bool(
            settings.enable and component in settings.components
        )

    def sizes(self, tensor_degree: int) -> Sizes:
        if tensor_degree not in self._sizes:
            self._sizes[tensor_degree] = self._count(tensor_degree)
        return self._sizes[tensor_degree]

    def _count(self, degree: int) -> Sizes:
        whole, root = Count(), Count()
        blocks = [Count() for _ in range(self.model.num_hidden_layers)]
        for name, parameter in parameters(self.model, self.job.lora).items():
            _, shape = parameter.part(degree - 1, degree)  # The last part is a largest one.
            group = blocks[int(name.split(".")[2])] if name.startswith("model.layers.") else root
            for count in (whole, group):
                count.trained += math.prod(shape) * parameter.trainable
                count.frozen += math.prod(shape) * (not parameter.trainable)
        return Sizes(whole, max(blocks, key=lambda block: block.all), root)
