"""`job.device = "xla"`: Trainium through torch-xla and neuronx-distributed.

Operations are recorded, not run, until `flush` hands the graph to the compiler. A graph is
compiled again whenever a shape changes, or a Python number changes to or from 0 or 1.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend  # Registers the `xla` process group.
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla._internal import pjrt
from torch_xla.debug import metrics
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer
from torch_xla.utils.checkpoint import checkpoint

from titanlite.backends.device import Device, PendingValues
from titanlite.backends.trainium.checks import FLASH_MULTIPLE
from titanlite.backends.trainium.compiler import CompileLog, short_compiler_errors
from titanlite.backends.trainium.detect import cores_per_rank, find_trainium
from titanlite.backends.trainium.zero import ZeroOne
from titanlite.config.resolved import Parallelism, ResolvedJob
from titanlite.errors import JobError
from titanlite.kernels.attention import Attend, Masked, first_visible
from titanlite.launch.ranks import Rank
from titanlite.models.architecture import Architecture
from titanlite.models.decoder import Decoder
from titanlite.models.modules import Module
from titanlite.parallel.engine import Engine, EngineSettings
from titanlite.parallel.mesh import Mesh

log = logging.getLogger(__name__)

FLASH_HEAD_SIZE = 128

# Importing torch-xla gives the root logger a handler, which would show each of our lines twice.
logging.root.handlers = [h for h in logging.root.handlers if type(h) is not logging.StreamHandler]


class XlaDevice(Device):
    kind = backend = "xla"
    runs_ahead = True
    scored_multiple = None

    def __init__(self, job: ResolvedJob, rank: Rank) -> None:
        super().__init__(job, rank)
        # `init_method="xla://"` would do this too, but its store listens on every interface.
        if rank.local_world_size > 1:
            pjrt.initialize_multiprocess(rank.local_rank, rank.local_world_size)
        else:
            pjrt.initialize_singleprocess()
        if xr.world_size() != rank.world_size:
            raise JobError(
                f"XLA's {xr.device_type()} runtime sees {xr.world_size()} of the job's "
                f"{rank.world_size} ranks, so they would not share their gradients. On a CPU, "
                "the xla device takes one rank: set NGPU=1."
            )
        self.torch = torch_xla.device()
        self.on_chip = xr.device_type() == "NEURON"
        instance = find_trainium()
        self.cores = cores_per_rank(instance.name) if instance else 1
        # One rank does without neuronx-distributed, whose ZeRO-1 subclasses torch-xla's.
        self.uses_library = rank.world_size > 1
        self.flash = False
        self.reader = ThreadPoolExecutor(1)
        self.watching = CompileLog(lambda: metrics.counter_value("UncachedCompile") or 0).watching  # type: ignore[method-assign]

    @contextmanager
    def running(self) -> Iterator[None]:
        with short_compiler_errors(), super().running():
            yield

    def mesh(self, layout: Parallelism, model: Architecture) -> Mesh:
        self.flash = (
            self.on_chip
            and not self.isolates
            and self.seq_len % FLASH_MULTIPLE == 0
            and self.bfloat16
            and model.head_dim <= FLASH_HEAD_SIZE
        )
        if not self.uses_library:
            return super().mesh(layout, model)
        from titanlite.backends.trainium.library import library_mesh

        degree = layout.tensor_parallel_degree
        if self.on_chip and (model.vocab_size % degree or model.intermediate_size % degree):
            log.warning(
                "parallelism.tensor_parallel_degree = %d cuts the vocabulary or the MLP unevenly, "
                "so ranks compile different graphs, which Neuron's runtime may not accept.",
                degree,
            )
        return library_mesh(layout, self.cores)

    def engine(self, model: Decoder, mesh: Mesh, job: ResolvedJob) -> Engine:
        settings = EngineSettings(job.training, job.optimizer, self.torch)
        if not self.uses_library:
            return ZeroOne(model, mesh, settings, _zero_of_one_rank)
        from titanlite.backends.trainium.library import library_zero

        return ZeroOne(model, mesh, settings, library_zero)

    def attention(
        self, positions: np.ndarray, ends: np.ndarray, window: int | None, span: int | None
    ) -> Attend:
        # Ignore `span`. It varies with the data, and each value would compile a graph.
        seq_len = self.seq_len
        if self.flash and (window or seq_len) >= seq_len:
            from titanlite.backends.trainium.library import Flash

            return Flash(seq_len, self.cores)
        return _Recomputed(self.put(first_visible(positions, window)), seq_len)

    @staticmethod
    def recompute(block: Module, *inputs: Any) -> Tensor:
        """Use torch-xla's checkpoint, whose barrier keeps the compiler from optimizing it away."""
        if not torch.is_grad_enabled():
            return Module.forward(block, *inputs)
        return checkpoint(Module.forward, block, *inputs)

    def seed(self, seed: int) -> None:
        torch_xla.manual_seed(seed)

    def flush(self) -> None:
        torch_xla.sync()

    def read(self, values: Tensor) -> PendingValues:
        return self.reader.submit(lambda: (values.cpu().tolist(), time.perf_counter())).result

    def peak_memory_gib(self) -> float | None:
        if not self.on_chip:
            return super().peak_memory_gib()
        try:
            return xm.get_memory_info(self.torch)["peak_bytes_used"] / 2**30
        except (KeyError, RuntimeError):  # A PJRT plug-in need not report memory.
            return None


class _Recomputed(Masked):
    """Recomputes each band in the backward pass. Otherwise XLA would keep all attention scores."""

    def band(self, q: Tensor, k: Tensor, v: Tensor, first: Tensor) -> Tensor:
        if not (q.requires_grad or k.requires_grad or v.requires_grad):
            return super().band(q, k, v, first)
        return checkpoint(super().band, q, k, v, first, preserve_rng_state=False)

    @staticmethod
    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        """Only the softmax is in float32. torch's own fallback would widen both matmuls too."""
        q = q.unflatten(2, (k.shape[2], -1))
        scores = torch.einsum("rqkgd,rtkd->rkgqt", q, k).float() * q.shape[-1] ** -0.5
        # AWS's own models call F.softmax, so that is the spelling known to be fused.
        weights = F.softmax(torch.where(mask[:, None], scores, -1e30), dim=-1).to(v.dtype)
        return torch.einsum("rkgqt,rtkd->rqkgd", weights, v).flatten(2, 3)


def _zero_of_one_rank(weights: Sequence[Tensor]) -> ZeroRedundancyOptimizer:
    return ZeroRedundancyOptimizer(
        weights,
        torch.optim.SGD,
        pin_layout=False,
        sharding_groups=[[0]],
        use_grad_acc_hook=True,
        save_master_weights=True,
    )
