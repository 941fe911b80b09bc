"""The inputs of the memory and time estimates: a job on some hardware, and a way to run it."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from titanlite.backends.hardware import Hardware
from titanlite.config.schema import Job
from titanlite.models.architecture import Architecture
from titanlite.models.layers import Activations
from titanlite.models.parameters import parameters
from titanlite.planning.layouts import Layout
from titanlite.planning.rates import Rates, sustained_rates


class Strategy(NamedTuple):
    """The choices that change a step's memory and speed, but not its result."""

    layout: Layout
    micro_batch_size: int
    """The sequences in one micro-batch."""
    micro_batches: int
    """How many micro-batches each rank runs in a step."""
    recomputed: int
    """How many blocks keep only their input, and recompute the rest in the backward pass."""
    keeps_only_matmuls: bool = False
    """Whether every block recomputes its cheap results (`selective_ac_option = "op"`)."""


@dataclass
class ParameterCount:
    """Parameters on one TP rank, before FSDP2 shards them."""

    trained: int = 0
    frozen: int = 0

    @property
    def all(self) -> int:
        return self.trained + self.frozen


class ModelSizes(NamedTuple):
    model: ParameterCount
    block: ParameterCount
    """The largest block."""
    root: ParameterCount
    """Everything outside the blocks: the embedding, the last norm and the head."""


@dataclass(frozen=True)
class Workload:
    """A job and its model on some hardware."""

    job: Job
    """Its compute type and `compile.enable` have been filled in."""
    model: Architecture
    hardware: Hardware
    sequences_per_epoch: int | None = None
    computed_fraction: float = 1.0
    """The share of the tokens that is left to compute when prefixes are shared."""
    _sizes: dict[int, ModelSizes] = field(default_factory=dict, repr=False)
    _activations: dict[int, Activations] = field(default_factory=dict, repr=False)

    @property
    def value_bytes(self) -> int:
        """The size of one value in the compute type."""
        return 2 if self.job.training.mixed_precision_param == "bfloat16" else 4

    @property
    def float8(self) -> bool:
        return bool(self.job.model.converters)

    @cached_property
    def rates(self) -> Rates:
        return sustained_rates(self.hardware, "bfloat16" if self.value_bytes == 2 else "float32")

    @cached_property
    def adapted(self) -> set[str]:
        """The last part of the name of each module that has a LoRA adapter."""
        names = parameters(self.model, self.job.lora)
        return {name.split(".")[-2] for name in names if name.endswith(".lora_A")}

    def compiles(self, component: str) -> bool:
        settings = self.job.compile
        return self.hardware.kind == "xla" or bool(
            settings.enable and component in settings.components
        )

    def activations(self, tensor_degree: int) -> Activations:
        """Of the block that has the most."""
        if tensor_degree not in self._activations:
            each = (block.activations(tensor_degree) for block in set(self.model.blocks))
            self._activations[tensor_degree] = max(each, key=lambda found: found.results)
        return self._activations[tensor_degree]

    def sizes(self, tensor_degree: int) -> ModelSizes:
        if tensor_degree not in self._sizes:
            self._sizes[tensor_degree] = self._count(tensor_degree)
        return self._sizes[tensor_degree]

    def _count(self, degree: int) -> ModelSizes:
        whole, root = ParameterCount(), ParameterCount()
        blocks = [ParameterCount() for _ in range(self.model.num_hidden_layers)]
        for name, parameter in parameters(self.model, self.job.lora).items():
            _, shape = parameter.part(degree - 1, degree)  # No rank has more than the last.
            group = blocks[int(name.split(".")[2])] if name.startswith("model.layers.") else root
            for count in (whole, group):
                count.trained += math.prod(shape) * parameter.trainable
                count.frozen += math.prod(shape) * (not parameter.trainable)
        return ModelSizes(whole, max(blocks, key=lambda block: block.all), root)
