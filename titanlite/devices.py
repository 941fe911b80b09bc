"""What differs by device, behind one interface. `Device` itself is the CPU."""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.config.resolved import Parallelism, ResolvedJob
from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.kernels.attention import Attend, Flex, Masked, PerExample, WholeRows, first_visible
from titanlite.launch.ranks import MEETING_FOLDER, Rank
from titanlite.models.architecture import Architecture
from titanlite.models.decoder import Decoder
from titanlite.models.recompute import recompute_all
from titanlite.parallel.engine import Engine, EngineSettings
from titanlite.parallel.join import joined
from titanlite.parallel.mesh import Mesh, build_mesh
from titanlite.parallel.peers import Peers
from titanlite.parallel.replicas import Replicas
from titanlite.planning.hardware import Hardware, gpu_hardware, trainium_hardware
from titanlite.trainium.detect import find_trainium, require_sdk

# Gives a tensor's values, and the `time.perf_counter()` at which the device had computed them.
Reading = Callable[[], tuple[list[float], float]]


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
        # Training and validation, times the kinds of attention and of block, pass the default 8.
        torch._dynamo.config.recompile_limit = 64
        # Or recomputed dropout would draw from generators of its own, which `seed` cannot reach.
        torch._functorch.config.graphsafe_rng_functionalization = False
        return torch.compile(function, backend=self.compiler, dynamic=dynamic, fullgraph=True)

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.torch)

    def attention(self, positions: np.ndarray, window: int | None, span: int | None) -> Attend:
        """With a `span`, plain causal attention over each run of that many tokens is right."""
        if not self.fixed_shapes:
            return PerExample(positions, window)
        return Masked(self.put(first_visible(positions, window)), self.seq_len)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def watching(self, work: str, step: int | None = None) -> AbstractContextManager[None]:
        """Around one piece of work, for a device that reports its compilations."""
        return nullcontext()

    def flush(self) -> None:
        """A micro-batch or a step has been queued whole."""

    def read(self, values: Tensor) -> Reading:
        now = time.perf_counter()
        return lambda: (values.tolist(), now)

    def peak_memory_gib(self) -> float | None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / (2**30 if sys.platform == "darwin" else 2**20)


class Gpu(Device):
    """NVIDIA's and, under ROCm, AMD's."""

    kind = "cuda"
    backend = "nccl"
    runs_ahead = True
    scored_multiple = 256

    def __init__(self, job: ResolvedJob, rank: Rank) -> None:
        super().__init__(job, rank)
        self.torch = _own_gpu(rank.local_rank)
        torch.cuda.set_device(self.torch)
        _use_expandable_segments()
        _require_triton()
        if job.job.memory_gib:
            total = torch.cuda.get_device_properties(self.torch).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, job.job.memory_gib * 2**30 / total))
        self._start = self._event()
        self._start.synchronize()
        self._start_time = time.perf_counter()

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.torch, non_blocking=True)

    def attention(self, positions: np.ndarray, window: int | None, span: int | None) -> Attend:
        # Some cuDNN releases go wrong on odd lengths, and it has no kernel for float32.
        if span and span % Flex.TILE == 0 and self.bfloat16:
            return WholeRows(span)
        return Flex(self.put(first_visible(positions, window)))

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def read(self, values: Tensor) -> Reading:
        on_host, done = values.to("cpu", non_blocking=True), self._event()

        def wait() -> tuple[list[float], float]:
            if done.query():  # Event times are float32, so each is taken from the one before.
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


def open_device(job: ResolvedJob, rank: Rank) -> Device:
    kind = device_kind(job.job.device)
    if kind == "xla":
        from titanlite.trainium.xla import XlaDevice

        return XlaDevice(job, rank)
    if kind == "neuron":
        from titanlite.trainium.neuron import NeuronDevice

        return NeuronDevice(job, rank)
    return Gpu(job, rank) if kind == "cuda" else Device(job, rank)


def device_kind(asked: str) -> str:
    """What `job.device` means here. `auto` does not pass over an accelerator in silence."""
    if asked == "cpu":
        return asked
    instance = find_trainium()
    if asked in ("neuron", "xla") or (asked == "auto" and instance):
        kind = instance.device if instance and asked == "auto" else asked
        require_sdk(kind, instance)
        return kind
    if torch.cuda.is_available():
        return "cuda"
    if asked == "cuda" or _gpu_in_sight() or torch.xpu.is_available():
        version = torch.__version__.partition("+")[0]
        raise JobError(
            f"torch {torch.__version__} finds no GPU that it can use: {_why_no_gpu()}. To install "
            "the build that fits this machine, run `pip install uv && uv pip install "
            f"--reinstall-package torch --torch-backend auto torch=={version}`. To train on the "
            'CPU, set job.device = "cpu".'
        )
    return "cpu"


def count_devices(asked: str) -> int:
    kind = device_kind(asked)
    if kind == "cuda":
        return torch.cuda.device_count()
    instance = find_trainium()
    return instance.ranks if instance and kind != "cpu" else 1


def find_hardware(job: Job, count: int | None = None, rank: Rank | None = None) -> Hardware:
    """This machine, as `count` ranks would use it, or as the job that `rank` is part of does."""
    kind: Any = device_kind(job.job.device)
    count = rank.world_size if rank else count or count_devices(kind)
    per_node = rank.local_world_size if rank else count
    if kind == "cuda":
        gpu = torch.cuda.get_device_properties(_own_gpu(rank.local_rank if rank else 0))
        bfloat16 = bool(torch.version.hip) or gpu.major >= 8  # Older ones only emulate it.
        return gpu_hardware(gpu.name, gpu.total_memory / 2**30, bfloat16, count, per_node)
    if kind != "cpu" and (instance := find_trainium()):
        known, share = (
            trainium_hardware(kind, instance.name, count, per_node),
            instance.share_of_rank,
        )
        peak = known.peak_flops and known.peak_flops * share
        return replace(known, memory_gib=known.memory_gib * share, peak_flops=peak)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return Hardware(kind, "CPU", count, per_node, memory / per_node, bfloat16=False)


def _own_gpu(local_rank: int) -> torch.device:
    """A scheduler may show each task just its own GPU."""
    visible = torch.cuda.device_count()
    alone = visible == 1 and MEETING_FOLDER not in os.environ
    if local_rank >= visible and not alone:
        raise JobError(f"More ranks were started here than its {visible} GPU(s). Lower NGPU.")
    return torch.device("cuda", 0 if alone else local_rank)


def _use_expandable_segments() -> None:
    """They leave fewer gaps in memory, so that plans hold. AMD's driver has hung on them."""
    if torch.version.hip or os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        return
    # Each variable warns or is ignored in some release, and this call was renamed in torch 2.10.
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


def _gpu_in_sight() -> str | None:
    """The maker of a GPU that the system has and that the user has not hidden."""
    hiding = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    if any(os.environ.get(name) in ("", "-1") for name in hiding):
        return None
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return "NVIDIA"
    return "AMD" if Path("/dev/kfd").exists() else None


def _why_no_gpu() -> str:
    maker = _gpu_in_sight()
    if maker == "NVIDIA" and torch.version.cuda:
        return f"NVIDIA's driver is not loaded, or is too old for CUDA {torch.version.cuda}"
    if maker == "AMD" and torch.version.hip:
        return "ROCm cannot open it. Check that this user may read /dev/kfd (the render group)"
    if maker:
        return f"this machine has an {maker} GPU, and this torch was not built for it"
    return "no NVIDIA or AMD GPU is visible to this process"
