"""Searches the layouts, micro-batch sizes and amounts of recomputation that the job leaves open."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from titanlite.backends.hardware import Hardware
from titanlite.backends.trainium.checks import TRN1_RANKS
from titanlite.planning.layouts import Layout, layouts
from titanlite.planning.length import global_batch_size
from titanlite.planning.memory import estimate_memory
from titanlite.planning.speed import step_seconds
from titanlite.planning.workload import Strategy, Workload

# The rest is for the allocator's gaps and the estimate's error, and on a CPU for other programs.
USABLE_SHARE = {"cuda": 0.95, "cpu": 0.8, "neuron": 0.8, "xla": 0.8}
AMD_USABLE_SHARE = 0.88  # There the allocator runs without expandable segments, so with more gaps.
# Assumed: what a GPU loses outside PyTorch's allocator, however small it is.
CUDA_CONTEXT_GIB = 0.6
NCCL_GIB = 0.6
SMALLER_SHARE = 0.9  # Of a plan's memory, for the next plan to try when it has run out.
# On an accelerator, the strategy that needs less memory wins if it is at most this much slower.
NEAR_TIE = 1.01
# The largest useful micro-batch: in tokens on a CPU, and in tokens times width on an accelerator.
CPU_TOKENS = 2_048
GPU_VALUES = 16_384 * 4_096


def usable_gib(work: Workload) -> float:
    hardware, available = work.hardware, work.hardware.memory_gib
    if hardware.kind == "cuda":
        available -= CUDA_CONTEXT_GIB + NCCL_GIB * (hardware.count > 1)
    return _usable_share(hardware) * min(available, work.job.job.memory_gib or math.inf)


def _usable_share(hardware: Hardware) -> float:
    return AMD_USABLE_SHARE if hardware.is_amd else USABLE_SHARE[hardware.kind]


def peak_gib(work: Workload, strategy: Strategy) -> float:
    return sum(estimate_memory(work, strategy).values())


def fits(work: Workload, strategy: Strategy) -> bool:
    return peak_gib(work, strategy) <= usable_gib(work)


def with_less_memory(work: Workload, strategy: Strategy) -> Workload:
    """Lower `job.memory_gib` so that whatever fits needs a tenth less than `strategy` does."""
    limit = SMALLER_SHARE * peak_gib(work, strategy) / _usable_share(work.hardware)
    return replace(work, job=work.job.updated(job={"memory_gib": float(f"{limit:.3g}")}))


def best_strategy(work: Workload) -> Strategy:
    """The fastest strategy that fits, or else the one that needs the least memory."""
    possible = layouts(work.job.parallelism, work.model, work.hardware)
    strategies = [
        strategy
        for layout in [layout for layout in possible if _is_sensible(work, layout)] or possible
        for plain in _micro_batches(work, layout)
        for strategy in _recomputations(work, plain)
    ]
    fitting = [strategy for strategy in strategies if fits(work, strategy)]
    if not fitting:
        return min(strategies, key=lambda strategy: peak_gib(work, strategy))
    if work.job.training.local_batch_size and not work.job.training.global_batch_size:
        # Here TP would shrink the global batch, so it is used only if nothing else fits.
        least = min(strategy.layout.tensor for strategy in fitting)
        fitting = [strategy for strategy in fitting if strategy.layout.tensor == least]
    best = min(step_seconds(work, strategy) for strategy in fitting)
    limit = best * (1 if work.hardware.kind == "cpu" else NEAR_TIE)
    fastest = [strategy for strategy in fitting if step_seconds(work, strategy) <= limit]
    # TP's smaller matmuls and many collectives cost more than the estimate says, so it loses ties.
    return min(fastest, key=lambda strategy: (strategy.layout.tensor, peak_gib(work, strategy)))


def _is_sensible(work: Workload, layout: Layout) -> bool:
    hardware, tensor = work.hardware, layout.tensor
    if layout.replicate > 1 and tensor < layout.shard * tensor < hardware.per_node:
        return False  # Sharding over only part of a node costs much memory and saves little.
    # Trainium's links cannot connect a TP group of every size.
    if hardware.name.startswith("trn1") and tensor not in TRN1_RANKS:
        return False
    if (hardware.kind, hardware.per_node, tensor) == ("xla", 64, 8):
        return False
    return work.job.training.seq_len % tensor == 0


def _micro_batches(work: Workload, layout: Layout) -> Iterator[Strategy]:
    training = work.job.training
    global_batch = global_batch_size(training, layout.data_parallel, work.sequences_per_epoch)
    per_rank = math.ceil(global_batch / layout.data_parallel)
    tokens = GPU_VALUES * layout.tensor // work.model.hidden_size
    most = max(1, (CPU_TOKENS if work.hardware.kind == "cpu" else tokens) // training.seq_len)
    # Try only the sizes that split a rank's share of the batch evenly, or nearly so.
    counts = {math.ceil(per_rank / size) for size in range(1, min(most, per_rank) + 1)}
    sizes = {math.ceil(per_rank / count) for count in counts}
    for size in [training.local_batch_size] if training.local_batch_size else sorted(sizes):
        yield Strategy(layout, size, math.ceil(per_rank / size), recomputed=0)


def _recomputations(work: Workload, plain: Strategy) -> Iterator[Strategy]:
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
        # Compiled for a GPU, this costs so little that it may win a near tie with no recomputation.
        nearly_free = work.hardware.kind == "cuda" and work.compiles("model")
        if (fewest or nearly_free) and work.hardware.kind != "xla":
            yield plain._replace(keeps_only_matmuls=True)
