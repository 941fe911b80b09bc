"""Trying layouts, micro-batches and recomputation, within what the job gives."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from titanlite.planning.layouts import Layout, layouts
from titanlite.planning.length import global_batch_size
from titanlite.planning.memory import estimate_memory
from titanlite.planning.speed import step_seconds
from titanlite.planning.workload import Setup, Workload
from titanlite.trainium.checks import TRN1_RANKS

# The rest is for the allocator's gaps and the estimate's error, and on a CPU for other programs.
USABLE_SHARE = {"cuda": 0.95, "cpu": 0.8, "neuron": 0.8, "xla": 0.8}
# Assumed: what a GPU loses outside PyTorch's allocator, however small it is.
CUDA_CONTEXT_GIB = 0.6
NCCL_GIB = 0.6
SMALLER_SHARE = 0.9
NEAR_TIE = 1.01  # On an accelerator, a gain this small is not worth any memory.
CPU_TOKENS = 2_048
GPU_VALUES = 16_384 * 4_096  # Tokens times width: a larger micro-batch is no faster.


def usable_gib(work: Workload) -> float:
    hardware, available = work.hardware, work.hardware.memory_gib
    if hardware.kind == "cuda":
        available -= CUDA_CONTEXT_GIB + NCCL_GIB * (hardware.count > 1)
    return USABLE_SHARE[hardware.kind] * min(available, work.job.job.memory_gib or math.inf)


def peak_gib(work: Workload, setup: Setup) -> float:
    return sum(estimate_memory(work, setup).values())


def fits(work: Workload, setup: Setup) -> bool:
    return peak_gib(work, setup) <= usable_gib(work)


def with_less_memory(work: Workload, setup: Setup) -> Workload:
    """Lower `job.memory_gib` so that whatever fits needs about a tenth less than `setup` does."""
    limit = SMALLER_SHARE * peak_gib(work, setup) / USABLE_SHARE[work.hardware.kind]
    return replace(work, job=work.job.updated(job={"memory_gib": float(f"{limit:.3g}")}))


def best_setup(work: Workload) -> Setup:
    """The fastest setup that fits, or else the one that needs least."""
    possible = layouts(work.job.parallelism, work.model, work.hardware)
    setups = [
        setup
        for layout in [layout for layout in possible if _is_sensible(work, layout)] or possible
        for plain in _micro_batches(work, layout)
        for setup in _recomputations(work, plain)
    ]
    fitting = [setup for setup in setups if fits(work, setup)]
    if not fitting:
        return min(setups, key=lambda setup: peak_gib(work, setup))
    if work.job.training.local_batch_size and not work.job.training.global_batch_size:
        # TP then shrinks the global batch, so it is taken only where memory requires it.
        least = min(setup.layout.tensor for setup in fitting)
        fitting = [setup for setup in fitting if setup.layout.tensor == least]
    best = min(step_seconds(work, setup) for setup in fitting)
    limit = best * (1 if work.hardware.kind == "cpu" else NEAR_TIE)
    fastest = [setup for setup in fitting if step_seconds(work, setup) <= limit]
    return min(fastest, key=lambda setup: peak_gib(work, setup))


def _is_sensible(work: Workload, layout: Layout) -> bool:
    hardware, tensor = work.hardware, layout.tensor
    if layout.replicate > 1 and tensor < layout.shard * tensor < hardware.per_node:
        return False  # Sharding over part of a node takes much memory to save little traffic.
    # Trainium's links cannot form every group.
    if hardware.name.startswith("trn1") and tensor not in TRN1_RANKS:
        return False
    if (hardware.kind, hardware.per_node, tensor) == ("xla", 64, 8):
        return False
    return work.job.training.seq_len % tensor == 0


def _micro_batches(work: Workload, layout: Layout) -> Iterator[Setup]:
    training = work.job.training
    step_rows = global_batch_size(training, layout.data_parallel, work.rows_per_epoch)
    rank_rows = math.ceil(step_rows / layout.data_parallel)
    tokens = GPU_VALUES * layout.tensor // work.model.hidden_size
    most = max(1, (CPU_TOKENS if work.hardware.kind == "cpu" else tokens) // training.seq_len)
    # Only sizes that split a rank's rows evenly, or nearly so.
    counts = {math.ceil(rank_rows / rows) for rows in range(1, min(most, rank_rows) + 1)}
    sizes = {math.ceil(rank_rows / count) for count in counts}
    for rows in [training.local_batch_size] if training.local_batch_size else sorted(sizes):
        yield Setup(layout, rows, math.ceil(rank_rows / rows), recomputed=0)


def _recomputations(work: Workload, plain: Setup) -> Iterator[Setup]:
    asked, layers = work.job.activation_checkpoint, work.model.num_hidden_layers
    if asked.by_operator:
        yield plain._replace(keeps_only_matmuls=True)
    elif asked.mode:
        yield plain._replace(recomputed=len(asked.recomputed_blocks(layers)))
    else:
        fewest = bisect_left(
            range(layers), True, key=lambda n: fits(work, plain._replace(recomputed=n))
        )
        yield plain._replace(recomputed=fewest)
        if fewest and work.hardware.kind != "xla":
            yield plain._replace(keeps_only_matmuls=True)
