"""Measures a device's matmul rate and memory bandwidth, or the bandwidth between devices.

The check runs `python -m titanlite.check.rates DEVICE RANKS FILE`, so that a failure here ends only
this process. The results go to FILE as JSON, in FLOP/s and bytes/s. With one rank they are those of
one device, and with several they are the link's.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from titanlite.config.schema import Comm
from titanlite.kernels.float8 import find_formats
from titanlite.kernels.matmul import sum_of_products
from titanlite.launch.ranks import find_rank, started_as_rank
from titanlite.launch.workers import run_workers
from titanlite.parallel.join import joined

COPY_BYTES = 2**29  # More than a processor's cache holds.
ROUNDS = 5


def device_rates(device: torch.device) -> dict[str, float]:
    """The matmul rate under the name of each type that the device has, and `memory`."""
    gpu = device.type == "cuda"
    size = 4096 if gpu else 1024
    # Random values, because a GPU multiplies zeros faster than real data.
    left, right = torch.randn(2, size, size, device=device)
    matmuls = {"float32": partial(sum_of_products, [left], [right.T])}
    if not gpu or torch.cuda.is_bf16_supported(including_emulation=False):
        matmuls["bfloat16"] = partial(sum_of_products, [left.bfloat16()], [right.bfloat16().T])
    if gpu and (formats := find_formats(device)):
        one, narrow = torch.ones((), device=device), formats[0]
        operands = left.to(narrow), right.to(narrow).T, one, one
        matmuls["float8"] = partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16)
    rates = {name: 2 * size**3 / _seconds(matmul, device) for name, matmul in matmuls.items()}

    source, target = torch.ones(2, COPY_BYTES // 4, device=device)
    seconds = _seconds(partial(target.copy_, source), device)
    return rates | {"memory": 2 * COPY_BYTES / seconds}  # Bytes read plus bytes written.


def link_rate(device: torch.device) -> dict[str, float]:
    """The bytes that each rank sends in a second of all-reducing: NCCL's "bus bandwidth"."""
    gpu, rank = device.type == "cuda", find_rank()
    values = torch.zeros(2**26 if gpu else 2**23, device=device)
    with joined("nccl" if gpu else "gloo", rank, Comm()):
        seconds = _seconds(partial(dist.all_reduce, values), device)
    return {"link": 2 * values.nbytes * (rank.world_size - 1) / rank.world_size / seconds}


def _seconds(operation: Callable[[], object], device: torch.device) -> float:
    """The median time of one call. The first round warms up and is not counted."""
    gpu = device.type == "cuda"
    calls, times = 20 if gpu else 1, []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        for _ in range(calls):
            operation()
        if gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def main(kind: str, ranks: int, output: Path) -> int:
    if ranks > 1 and not started_as_rank():
        return run_workers([sys.executable, "-m", __spec__.name, *sys.argv[1:]], ranks, {})
    device, rank = torch.device(kind), find_rank()
    if kind == "cuda":
        torch.cuda.set_device(rank.local_rank)
    rates = link_rate(device) if ranks > 1 else device_rates(device)
    if rank.rank == 0:
        output.write_text(json.dumps(rates))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])))
