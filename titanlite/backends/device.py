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

# Gives a tensor's values, and the `time.perf_counter()` at which the device had computed them.
PendingValues = Callable[[], tuple[list[float], float]]


class Device:
    kind = "cpu"
    backend = "gloo"
    compiler = "inductor"
    runs_ahead = False
    """Whether the host queues work, so that reading a step's result at once would stall it."""
    scored_multiple: int | None = 16
    """The head takes the trained tokens, padded to a multiple of this; None takes all tokens."""
    recompute = staticmethod(recompute_all)

    def __init__(self, job: ResolvedJob, rank: Rank) -> None:
        """It keeps only the settings that no change of plan affects."""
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
        """Whether its attention takes examples that share a start."""
        return not self.fixed_shapes

    @contextmanager
    def running(self) -> Iterator[None]:
        """Join the other ranks. Everything that touches the device happens inside."""
        with joined(self.backend, self.rank, self.comm):
            self.peers = Peers(self.comm.init_timeout_seconds)
            yield

    def set_timeouts(self, mesh: Mesh, seconds: int) -> None:
        """How long the devices' collectives wait for another rank."""
        # It is public from torch 2.14.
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
        # torch 2.11 warns every run that recomputes under a policy. Our blocks do as it asks.
        logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
        # Training and validation, times the kinds of attention and of block, pass the default 8.
        torch._dynamo.config.recompile_limit = 64
        # Or recomputed dropout would draw from generators of its own, which `seed` cannot reach.
        torch._functorch.config.graphsafe_rng_functionalization = False
        return torch.compile(function, backend=self.compiler, dynamic=dynamic, fullgraph=True)

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.torch)

    def attention(
        self, positions: np.ndarray, ends: np.ndarray, window: int | None, span: int | None
    ) -> Attend:
        """With a `span`, plain causal attention over each run of that many tokens is right."""
        if not self.fixed_shapes:
            return PerExample(positions, ends, window)
        return Masked(self.put(first_visible(positions, window)), self.seq_len)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def watching(self, work: str, step: int | None = None) -> AbstractContextManager[None]:
        """Around one piece of work, for a device that reports its compilations."""
        return nullcontext()

    def flush(self) -> None:
        """A micro-batch or a step has been queued whole."""

    def read(self, values: Tensor) -> PendingValues:
        now = time.perf_counter()
        return lambda: (values.tolist(), now)

    def peak_memory_gib(self) -> float | None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / (2**30 if sys.platform == "darwin" else 2**20)
