"""The back end for NVIDIA GPUs and, through ROCm, AMD GPUs."""

import os
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from titanlite.backends.device import Device, PendingValues
from titanlite.config.resolved import ResolvedJob
from titanlite.errors import JobError
from titanlite.kernels.attention import Attend, EqualLengths, Flex
from titanlite.launch.ranks import MEETING_FOLDER, Rank


class Gpu(Device):
    kind = "cuda"
    backend = "nccl"
    runs_ahead = True
    scored_multiple = 256

    def __init__(self, job: ResolvedJob, rank: Rank) -> None:
        super().__init__(job, rank)
        self.torch = own_gpu(rank.local_rank)
        torch.cuda.set_device(self.torch)
        _use_expandable_segments()
        _require_triton()
        if job.job.memory_gib:
            total = torch.cuda.get_device_properties(self.torch).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, job.job.memory_gib * 2**30 / total))
        self._start = self._event()
        self._start.synchronize()
        self._start_time = time.perf_counter()

    @property
    def attends_to_trees(self) -> bool:
        return True

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.torch, non_blocking=True)

    def attention(
        self, positions: np.ndarray, ends: np.ndarray, window: int | None, span: int | None
    ) -> Attend:
        # Some cuDNN releases are wrong at unaligned lengths, and cuDNN has no float32 kernel.
        if span and span % Flex.TILE == 0 and self.bfloat16:
            return EqualLengths(span)
        return Flex(self.put(positions), self.put(ends), window)

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def read(self, values: Tensor) -> PendingValues:
        on_host, done = values.to("cpu", non_blocking=True), self._event()

        def wait() -> tuple[list[float], float]:
            if done.query():
                # Elapsed times are only float32, so measure each from the previous event.
                self._start_time += self._start.elapsed_time(done) / 1000
            else:
                done.synchronize()
                self._start_time = time.perf_counter()
            self._start = done
            return on_host.tolist(), self._start_time

        return wait

    def peak_memory_gib(self) -> float:
        return torch.cuda.max_memory_allocated() / 2**30

    def _event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def own_gpu(local_rank: int) -> torch.device:
    """This rank's GPU. It is number 0 if a scheduler shows each task only its own."""
    visible = torch.cuda.device_count()
    alone = visible == 1 and MEETING_FOLDER not in os.environ
    if local_rank >= visible and not alone:
        raise JobError(f"More ranks were started here than its {visible} GPU(s). Lower NGPU.")
    return torch.device("cuda", 0 if alone else local_rank)


def _use_expandable_segments() -> None:
    """Reduce fragmentation, which the memory estimate assumes. AMD's driver can hang on this."""
    if torch.version.hip or os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        return
    # Some torch release ignores or warns about each variable, so call the allocator directly.
    # The function was renamed in torch 2.10.
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (configure or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")


def _require_triton() -> None:
    """Attention is always compiled on a GPU, and Triton builds a C module on its first use."""
    from torch.utils._triton import triton_backend

    try:
        triton_backend()
    except Exception as error:
        raise JobError(
            f"Triton, which training on a GPU needs, does not work here: {error}\nIt takes the "
            "triton package, a C compiler and Python's headers (on Debian, gcc and python3-dev)."
        ) from None
