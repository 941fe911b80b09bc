"""The interface to a device. `Device` itself is the CPU, and the other back ends subclass it."""

import logging
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.config.resolved import Parallelism, ResolvedJob
from titanlite.kernels.attention import Attend, Masked, PerExample, first_visible
from titanlite.launch.malloc import MMAP_THRESHOLD, TRIM_THRESHOLD, configure_malloc
from titanlite.launch.ranks import Rank
from titanlite.models.architecture import Architecture
from titanlite.models.decoder import Decoder
from titanlite.models.recompute import recompute_all
from titanlite.parallel.engine import Engine, EngineSettings
from titanlite.parallel.join import joined
from titanlite.parallel.mesh import Mesh, build_mesh
from titanlite.parallel.peers import Peers
from titanlite.parallel.replicas import Replicas

# Waits for a tensor. Returns its values, and the `time.perf_counter()` at which they were ready.
PendingValues = Callable[[], tuple[list[float], float]]


class Device:
    kind = "cpu"
    backend = "gloo"
    compiler = "inductor"
    runs_ahead = False
    """Whether the device runs asynchronously, so that reading a result at once would stall it."""
    scored_multiple: int | None = 16
    """The head computes the trained tokens, padded to a multiple of this. With None, it computes
    every token."""
    recompute = staticmethod(recompute_all)

    def __init__(self, job: ResolvedJob, rank: Rank) -> None:
        """The plan may change later, so keep only the settings that do not depend on it."""
        self.rank, self.comm, self.compiles = rank, job.comm, job.compile.enable
        self.seq_len, self.isolates = job.training.seq_len, job.data.isolate_documents
        self.bfloat16 = job.training.mixed_precision_param == "bfloat16"
        self.torch = torch.device("cpu")
        self.fixed_shapes = self.kind != "cpu" or self.compiles
        if self.kind == "cpu":
            # Keep freed memory for reuse. By default, glibc would return each activation's pages
            # to the system, and the next one would have to fault them in again.
            configure_malloc({MMAP_THRESHOLD: 2**25, TRIM_THRESHOLD: 2**31 - 1})

    @property
    def attends_to_trees(self) -> bool:
        """Whether its attention can handle examples that share a prefix."""
        return not self.fixed_shapes

    @contextmanager
    def running(self) -> Iterator[None]:
        """Join the other ranks. Everything that touches the device happens inside."""
        with joined(self.backend, self.rank, self.comm):
            self.peers = Peers(self.comm.init_timeout_seconds)
            yield

    def set_timeouts(self, mesh: Mesh, seconds: int) -> None:
        """Set how long the devices' collectives wait for another rank."""
        # This function is private before torch 2.14.
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        if mesh.devices is not None:
            for group in {None, *mesh.devices.get_all_groups(), *mesh.tp.groups.values()}:
                set_timeout(timedelta(seconds=seconds), group)

    def mesh(self, layout: Parallelism, model: Architecture) -> Mesh:
        mesh = build_mesh(layout, model.num_key_value_heads, self.kind)
        self.set_timeouts(mesh, self.comm.init_timeout_seconds)  # New groups do not inherit it.
        return mesh

    def engine(self, model: Decoder, mesh: Mesh, job: ResolvedJob) -> Engine:
        settings = EngineSettings(job.training, job.optimizer, self.torch)
        if mesh.shards == 1:
            compiler = self.compile if self.kind == "cuda" and self.compiles else None
            return Replicas(model, mesh, settings, compiler)
        from titanlite.parallel.fsdp import FullySharded

        return FullySharded(model, mesh, settings, job.parallelism.fsdp_reshard_after_forward)

    def compile(self, function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
        # torch 2.11 always warns about selective recomputation. Our blocks meet its conditions.
        logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
        # Each mix of mode, attention and kind of block is a graph, and the default limit is 8.
        torch._dynamo.config.recompile_limit = 64
        # With this on, recomputed dropout uses generators of its own, which `seed` cannot set.
        torch._functorch.config.graphsafe_rng_functionalization = False
        return torch.compile(function, backend=self.compiler, dynamic=dynamic, fullgraph=True)

    def put(self, array: np.ndarray) -> Tensor:
        """Copy `array` to the device."""
        return torch.from_numpy(array).to(self.torch)

    def attention(
        self, positions: np.ndarray, ends: np.ndarray, window: int | None, span: int | None
    ) -> Attend:
        """Build a micro-batch's attention. `data/prefixes.py` explains `positions` and `ends`.

        `span` is the length of every example, if all have the same. They then need no mask.
        """
        if not self.fixed_shapes:
            return PerExample(positions, ends, window)
        return Masked(self.put(first_visible(positions, window)), self.seq_len)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def watching(self, work: str, step: int | None = None) -> AbstractContextManager[None]:
        """On Trainium, log the compilations that happen inside this context."""
        return nullcontext()

    def flush(self) -> None:
        """Called after a micro-batch or a step has been queued. XLA then runs its graph."""

    def read(self, values: Tensor) -> PendingValues:
        """Start copying `values` to the host."""
        now = time.perf_counter()
        return lambda: (values.tolist(), now)

    def peak_memory_gib(self) -> float | None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / (2**30 if sys.platform == "darwin" else 2**20)
