"""The ways to split the ranks between replication, sharding and tensor parallelism (TP)."""

import math
from typing import NamedTuple

from titanlite.backends.hardware import Hardware
from titanlite.config.schema import Parallelism
from titanlite.errors import JobError
from titanlite.models.architecture import Architecture

DEGREES = ("data_parallel_replicate_degree", "data_parallel_shard_degree", "tensor_parallel_degree")


class Layout(NamedTuple):
    replicate: int
    shard: int
    tensor: int

    @property
    def data_parallel(self) -> int:
        return self.replicate * self.shard


def given_degrees(parallelism: Parallelism) -> dict[str, int]:
    return {name: getattr(parallelism, name) for name in DEGREES if getattr(parallelism, name)}


def tensor_degrees(model: Architecture) -> list[int]:
    """The TP degrees that divide the query heads, and split or replicate the KV heads evenly."""
    kv_heads = model.num_key_value_heads
    degrees = _divisors(model.num_attention_heads)
    return [degree for degree in degrees if kv_heads % degree == 0 or degree % kv_heads == 0]


def layouts(parallelism: Parallelism, model: Architecture, hardware: Hardware) -> list[Layout]:
    """Every layout with the degrees that the job gives. TP crosses nodes only if asked to."""
    given = given_degrees(parallelism)
    possible = [
        Layout(hardware.count // (shard * tensor), shard, tensor)
        for tensor in tensor_degrees(model)
        if hardware.count % tensor == 0
        and (hardware.per_node % tensor == 0 or parallelism.tensor_parallel_degree)
        for shard in _divisors(hardware.count // tensor)
    ]
    return [
        layout
        for layout in possible
        if all(given.get(name, n) == n for name, n in zip(DEGREES, layout, strict=True))
    ]


def check_layout(parallelism: Parallelism, model: Architecture, hardware: Hardware) -> None:
    tensor = parallelism.tensor_parallel_degree
    if tensor and tensor not in tensor_degrees(model):
        raise JobError(
            f"parallelism.tensor_parallel_degree = {tensor} must divide the model's "
            f"{model.num_attention_heads} query heads, and divide or be a multiple of its "
            f"{model.num_key_value_heads} KV heads. "
            f"Use one of {', '.join(map(str, tensor_degrees(model)))}."
        )
    if not layouts(parallelism, model, hardware):
        given = given_degrees(parallelism)
        keys = " x ".join(f"parallelism.{name} = {degree}" for name, degree in given.items())
        multiple = "" if len(given) == len(DEGREES) else "a multiple of "
        raise JobError(
            f"{keys} takes {multiple}{math.prod(given.values())} ranks, but the job has "
            f"{hardware.count}. Change the number of ranks ($NGPU), or the degrees; "
            "those that are left out are chosen to fit."
        )


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})
