"""Suggests what to change when a job does not fit. Each suggestion fits, by the estimate."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from titanlite.backends.hardware import GPUS_PER_NODE
from titanlite.config.defaults import with_lora_defaults
from titanlite.planning.layouts import given_degrees, layouts
from titanlite.planning.search import best_strategy, fits, with_less_memory
from titanlite.planning.workload import Strategy, Workload

MOST_NODES = 128
SHORTEST_SEQUENCE = 512

Change = dict[str, Any]
"""New values by dotted key; `None` removes the key from the job."""


def advise(work: Workload, strategy: Strategy) -> str:
    if fits(work, strategy):
        work = with_less_memory(work, strategy)
        if _can_fit(work):
            return f"To plan for less, use --job.memory_gib {work.job.job.memory_gib}."
    ways = []
    if change := next((c for c in _changes(work, strategy) if _can_fit(_changed(work, c))), None):
        ways.append(f"with {_as_overrides(change)}")
    if count := _fewest_devices(work):
        on_gpus, nodes = work.hardware.kind == "cuda", count // work.hardware.per_node
        ways.append(f"on {count} such devices" if on_gpus else f"on {nodes} such instances")
    if not ways:
        return "Use a smaller model, a lower training.seq_len or devices with more memory."
    return f"It fits {', or '.join(ways)}."


def _changes(work: Workload, strategy: Strategy) -> Iterator[Change]:
    """The changes to try: first those that keep the job's results, then those that alter them."""
    job, training = work.job, work.job.training
    harmless: list[Change] = []
    if job.parallelism.fsdp_reshard_after_forward == "never":
        harmless.append({"parallelism.fsdp_reshard_after_forward": "default"})
    if job.activation_checkpoint.mode not in (None, "full"):
        harmless.append({"activation_checkpoint.mode": None})
    if training.local_batch_size and training.local_batch_size > 1:
        batch = (
            training.global_batch_size or strategy.micro_batch_size * strategy.layout.data_parallel
        )
        harmless.append({"training.local_batch_size": None, "training.global_batch_size": batch})
    if degrees := given_degrees(job.parallelism):
        harmless.append({f"parallelism.{name}": None for name in degrees})
    everything: Change = {}
    for count in range(1, len(harmless) + 1):
        for changes in combinations(harmless, count):
            everything = {key: value for change in changes for key, value in change.items()}
            yield everything
    for halvings in range(1, (training.seq_len // SHORTEST_SEQUENCE).bit_length()):
        yield everything | {"training.seq_len": training.seq_len >> halvings}
    if job.model.pretrained and not job.lora.enabled:
        yield from ({"lora.rank": 16}, everything | {"lora.rank": 16})


def _fewest_devices(work: Workload) -> int | None:
    hardware = work.hardware
    if hardware.kind == "cpu":  # More ranks would share the same memory.
        return None
    node = max(hardware.per_node, GPUS_PER_NODE) if hardware.kind == "cuda" else hardware.per_node
    for count in (*range(1, node), *range(node, node * MOST_NODES + 1, node)):
        larger = replace(work, hardware=replace(hardware, count=count, per_node=min(count, node)))
        if count > hardware.count and _can_fit(larger):
            return count
    return None


def _can_fit(work: Workload) -> bool:
    possible = layouts(work.job.parallelism, work.model, work.hardware)
    return bool(possible) and fits(work, best_strategy(work))


def _changed(work: Workload, change: Change) -> Workload:
    return replace(work, job=with_lora_defaults(work.job.with_keys(change)), _sizes={})


def _as_overrides(change: Change) -> str:
    words = (f"--unset {key}" if new is None else f"--{key} {new}" for key, new in change.items())
    return " ".join(words)
