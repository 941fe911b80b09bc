"""Refusing what is known to fail on Trainium, before a compilation that takes many minutes."""

import logging
import os

from titanlite.backends.hardware import Hardware
from titanlite.config.schema import Job
from titanlite.errors import JobError

log = logging.getLogger(__name__)

FLASH_MULTIPLE = 2048
TRN1_RANKS = (1, 2, 8, 32)  # The numbers of ranks on one instance that AWS supports for training.
# With these set, graphs are compiled but not run. neuron_parallel_compile sets the first.
COMPILE_ONLY = {"xla": "NEURON_EXTRACT_GRAPHS_ONLY", "neuron": "TORCH_NEURONX_COMPILE_ONLY"}


def for_trainium(job: Job, hardware: Hardware) -> Job:
    """Check the job, and replace unsupported settings that only affect speed, with a notice."""
    if hardware.kind not in ("xla", "neuron"):
        return job
    if faults := _faults(job, hardware):
        raise JobError("\n".join(faults))
    return _for_xla(job) if hardware.kind == "xla" else job


def _faults(job: Job, hardware: Hardware) -> list[str]:
    faults = []
    degree, seq_len = job.parallelism.tensor_parallel_degree, job.training.seq_len
    on_xla = hardware.kind == "xla"
    if os.environ.get(COMPILE_ONLY[hardware.kind]) == "1" and job.checkpoint.enable:
        faults.append(
            f"{COMPILE_ONLY[hardware.kind]} is set, so every loss and weight would be garbage. "
            "To fill the compile cache, run `titanlite precompile` on its own."
        )
    if job.model.converters:
        faults.append("model.converters asks for float8, which Trainium jobs lack. Remove it.")
    if on_xla and job.optimizer.name == "Muon":
        faults.append('optimizer.name = "Muon" does not run on the xla device. Use "AdamW".')
    if degree and seq_len % degree:
        faults.append(
            f"training.seq_len = {seq_len} is split over parallelism.tensor_parallel_degree = "
            f"{degree} ranks, so it must be a multiple of that: {seq_len + -seq_len % degree}."
        )
    if hardware.name.startswith("trn1") and hardware.per_node not in TRN1_RANKS:
        faults.append(
            f"{hardware.name} cannot connect {hardware.per_node} ranks. Set NGPU, or the tasks "
            f"on each node, to one of {', '.join(map(str, TRN1_RANKS))}."
        )
    if hardware.name.startswith("trn1") and hardware.per_node < min(hardware.count, TRN1_RANKS[-1]):
        faults.append(
            f"A job on several Trn1 instances must use all {TRN1_RANKS[-1]} cores of each, and "
            f"this one has {hardware.per_node} ranks on each. Set the tasks on each node to that."
        )
    if on_xla and hardware.name.startswith("trn2") and (hardware.per_node, degree) == (64, 8):
        faults.append(
            "neuronx-distributed cannot place parallelism.tensor_parallel_degree = 8 over the 64 "
            f"ranks of {hardware.name}. Use 4, 16 or 32."
        )
    return faults


def _for_xla(job: Job) -> Job:
    layout, recomputation = job.parallelism, job.activation_checkpoint
    if (replicas := layout.data_parallel_replicate_degree or 1) > 1:
        log.warning("On xla, ZeRO-1 shards the optimizer over the %d replicas too.", replicas)
    shards = layout.data_parallel_shard_degree and layout.data_parallel_shard_degree * replicas
    job = job.updated(
        parallelism={"data_parallel_replicate_degree": 1, "data_parallel_shard_degree": shards}
    )
    if (recomputation.mode, recomputation.selective_ac_option) == ("selective", "op"):
        log.warning("XLA cannot recompute single operators. Whole blocks are recomputed if needed.")
        job = job.updated(activation_checkpoint={"mode": None})
    if job.compile.enable:
        log.warning("compile.enable has no effect on xla, which compiles everything.")
    if not job.data.isolate_documents and job.training.seq_len % FLASH_MULTIPLE:
        log.warning(
            "Trainium's flash attention needs a training.seq_len that is a multiple of %d, so the "
            "slower masked attention is used.",
            FLASH_MULTIPLE,
        )
    return job.updated(compile={"enable": False})
