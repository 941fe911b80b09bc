"""Finds out what this machine has, and opens the back end for it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from titanlite.backends.device import Device
from titanlite.backends.gpu import Gpu, own_gpu
from titanlite.backends.hardware import Hardware, gpu_hardware, trainium_hardware
from titanlite.backends.trainium.detect import find_trainium, require_sdk
from titanlite.config.resolved import ResolvedJob
from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.launch.ranks import Rank


def open_device(job: ResolvedJob, rank: Rank) -> Device:
    kind = device_kind(job.job.device)
    if kind == "xla":
        from titanlite.backends.trainium.xla import XlaDevice

        return XlaDevice(job, rank)
    if kind == "neuron":
        from titanlite.backends.trainium.neuron import NeuronDevice

        return NeuronDevice(job, rank)
    return Gpu(job, rank) if kind == "cuda" else Device(job, rank)


def device_kind(asked: str) -> str:
    """Resolve `job.device`. With `auto`, an accelerator that cannot be used is an error."""
    if asked == "cpu":
        return asked
    instance = find_trainium()
    if asked in ("neuron", "xla") or (asked == "auto" and instance):
        kind = instance.device if instance and asked == "auto" else asked
        require_sdk(kind, instance)
        return kind
    if torch.cuda.is_available():
        return "cuda"
    if asked == "cuda" or _installed_gpu_maker() or torch.xpu.is_available():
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
    """Describe this machine's devices, for a job of `count` ranks or for the job of `rank`."""
    kind: Any = device_kind(job.job.device)
    count = rank.world_size if rank else count or count_devices(kind)
    per_node = rank.local_world_size if rank else count
    if kind == "cuda":
        gpu = torch.cuda.get_device_properties(own_gpu(rank.local_rank if rank else 0))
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


def _installed_gpu_maker() -> str | None:
    """The maker of a GPU that the system has and that the user has not hidden."""
    hiding = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    if any(os.environ.get(name) in ("", "-1") for name in hiding):
        return None
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return "NVIDIA"
    return "AMD" if Path("/dev/kfd").exists() else None


def _why_no_gpu() -> str:
    maker = _installed_gpu_maker()
    if maker == "NVIDIA" and torch.version.cuda:
        return f"NVIDIA's driver is not loaded, or is too old for CUDA {torch.version.cuda}"
    if maker == "AMD" and torch.version.hip:
        return "ROCm cannot open it. Check that this user may read /dev/kfd (the render group)"
    if maker:
        return f"this machine has an {maker} GPU, and this torch was not built for it"
    return "no NVIDIA or AMD GPU is visible to this process"
