"""`job.device = "neuron"`: native TorchNeuron, on the same FSDP2 and TP path as a GPU."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch_neuronx
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from titanlite.backends.device import Device, PendingValues
from titanlite.backends.trainium.compiler import CompileLog, short_compiler_errors
from titanlite.config.resolved import ResolvedJob
from titanlite.kernels.attention import Attend, EqualLengths, Masked, first_visible
from titanlite.launch.ranks import Rank
from titanlite.parallel.mesh import Mesh

log = logging.getLogger(__name__)


class NeuronDevice(Device):
    kind = backend = compiler = "neuron"
    scored_multiple = None
    attends_to_trees = False

    def __init__(self, job: ResolvedJob, rank: Rank) -> None:
        super().__init__(job, rank)
        self.torch = torch.device(self.kind)  # Joining the process group picks this rank's core.
        started: list[Any] = []
        torch._dynamo.callback.on_compile_start(started.append)
        self.watching = CompileLog(started.__len__).watching  # type: ignore[method-assign]

    @contextmanager
    def running(self) -> Iterator[None]:
        with short_compiler_errors(), super().running():
            yield
            if slow := sorted(set(torch_neuronx.get_fallback_ops())):
                log.warning("These operators ran on the host's CPU: %s.", ", ".join(slow))

    def set_timeouts(self, mesh: Mesh, seconds: int) -> None:
        """Does nothing: the Neuron runtime has its own timeouts."""

    def attention(
        self, positions: np.ndarray, ends: np.ndarray, window: int | None, span: int | None
    ) -> Attend:
        # Ignore `span`. It varies with the data, and each value would compile a graph.
        seq_len = self.seq_len
        if not self.isolates and (window or seq_len) >= seq_len:
            return EqualLengths(seq_len)
        return _Recomputed(self.put(first_visible(positions, window)), seq_len)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def read(self, values: Tensor) -> PendingValues:
        result = values.tolist(), time.perf_counter()
        return lambda: result

    def peak_memory_gib(self) -> float:
        return torch_neuronx.max_memory_allocated() / 2**30


class _Recomputed(Masked):
    """Recomputes each band in the backward pass, so that its scores are not kept."""

    def band(self, q: Tensor, k: Tensor, v: Tensor, first: Tensor) -> Tensor:
        return checkpoint(Masked.band, self, q, k, v, first, use_reentrant=False)
