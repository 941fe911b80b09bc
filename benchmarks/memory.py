"""Compares the planner's memory estimate with PyTorch's memory tracker.

    python benchmarks/memory.py [WORD ...]

Each case takes steps of the real trainer as one rank of its job, on fake tensors and the fake
process group, so it needs no memory and no GPU. The small `compiled` cases run on real tensors.
With words, only the cases that contain all of them run.
"""

import gc
import sys
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from titanlite.backends.device import Device
from titanlite.backends.gpu import Gpu
from titanlite.backends.hardware import Hardware, named_hardware
from titanlite.config.load import load_job
from titanlite.config.resolved import resolve
from titanlite.data.batch import Batch
from titanlite.kernels.attention import EqualLengths
from titanlite.launch.ranks import Rank
from titanlite.models.decoder import Decoder
from titanlite.models.source import open_model
from titanlite.parallel.mesh import build_mesh
from titanlite.planning.choose import make_plan
from titanlite.run.inputs import ResolvedInputs
from titanlite.run.trainer import Trainer

BASE = Path(__file__).parent.parent / "train_configs" / "debug_model.toml"

# The words of a case, as overrides.
WORDS = {
    "qwen3": "--model.name qwen3",
    "size": "--model.flavor {}",
    "layers": "--model.config.num_hidden_layers {}",
    "vocab": "--model.config.vocab_size {}",
    "seq": "--training.seq_len {}",
    "rows": "--training.local_batch_size {}",
    "batch": "--training.global_batch_size {}",
    "replicate": "--parallelism.data_parallel_replicate_degree {}",
    "shard": "--parallelism.data_parallel_shard_degree {}",
    "tp": "--parallelism.tensor_parallel_degree {}",
    "reshard": "--parallelism.fsdp_reshard_after_forward {}",
    "none": "--activation_checkpoint.mode none",
    "full": "--activation_checkpoint.mode full",
    "selective": "--activation_checkpoint.mode selective "
    "--activation_checkpoint.selective_ac_option {}",
    "budget": "--activation_checkpoint.mode memory_budget --activation_checkpoint.memory_budget {}",
    "lora": "--lora.rank {}",
    "dropout": "--lora.dropout {}",
    "targets": "--lora.targets {}",
    "muon": "--optimizer.name Muon",
    "bfloat16": "--training.mixed_precision_param bfloat16",
    "float32": "--training.mixed_precision_param float32",
    "compiled": "--compile.enable",
}
CASES = """\
1xCPU size=debugmodel seq=2048 rows=8 none
1xCPU size=s seq=512 rows=4 none
1xCPU size=s seq=512 rows=4 none muon
1xCPU size=s seq=2048 rows=4 selective=op
2xCPU size=m seq=2048 rows=1 shard=2 selective=2
2xCPU size=m seq=2048 rows=2 tp=2 none bfloat16
1xCPU qwen3 size=0.6B seq=512 rows=4 none lora=16
1xCPU qwen3 size=0.6B seq=2048 rows=2 none lora=16 dropout=0.1 targets=q_proj,v_proj
4xCPU qwen3 size=0.6B seq=2048 rows=1 batch=8 shard=2 tp=2 full
1xH100 size=s seq=2048 rows=32 none
1xH100 size=1B seq=8192 rows=1 batch=4 none
1xH100 size=1B seq=1024 rows=1 full
1xH100 size=1B seq=8192 rows=2 selective=op muon
1xH100 size=8B layers=8 seq=8192 rows=1 batch=4 none
1xH100 qwen3 size=8B seq=8192 rows=1 none lora=64
1xH100 qwen3 size=8B seq=4096 rows=1 budget=0.25 lora=16
1xH100 qwen3 size=8B seq=32768 rows=1 full lora=64 dropout=0.05
8xH100 size=xl seq=2048 rows=8 replicate=8 selective=3 float32
8xH100 size=8B seq=8192 rows=1 shard=8 selective=op
8xH100 size=8B seq=8192 rows=1 batch=32 shard=8 none reshard=never
8xH100 size=8B seq=512 rows=1 shard=8 full
8xH100 size=8B seq=8192 rows=2 tp=8 none
8xH100 qwen3 size=0.6B seq=4096 rows=4 shard=8 selective=op
8xH100 qwen3 size=1.7B seq=512 rows=1 batch=16 shard=8 none reshard=always
8xH100 qwen3 size=32B seq=4096 rows=2 shard=8 full
8xH100 qwen3 size=32B seq=1024 rows=1 shard=8 full lora=16
8xH100 qwen3 size=8B seq=8192 rows=1 shard=2 tp=4 none lora=64 targets=embed_tokens,lm_head,up_proj
16xH100 size=agpt-2b seq=8192 rows=2 batch=8 replicate=2 tp=8 budget=0.5
64xH100 size=8B seq=8192 rows=1 batch=128 replicate=8 shard=8 selective=2
64xH100 size=agpt-20b seq=8192 rows=1 shard=64 full
64xH100 size=70B seq=8192 rows=8 shard=8 tp=8 full
64xH100 size=70B seq=8192 rows=1 shard=4 tp=16 selective=op
128xH100 size=405B seq=8192 rows=2 shard=16 tp=8 full
1xH100 size=debugmodel vocab=4096 seq=512 rows=8 none compiled
1xH100 size=debugmodel vocab=512 seq=512 rows=8 full compiled
1xH100 size=debugmodel vocab=1024 seq=512 rows=8 none lora=8 dropout=0.1 compiled
4xH100 size=debugmodel vocab=1024 seq=512 rows=8 shard=2 tp=2 selective=op compiled
""".splitlines()


class Tracker(MemTracker):
    """Leaves out the statistics by module, whose hooks fail on frozen weights and second passes."""

    def __init__(self):
        super().__init__()
        self._mod_tracker = mock.MagicMock(is_bw=False)


class FusedNorm(torch.autograd.Function):
    """Keeps what a GPU's RMSNorm kernel keeps. A CPU's is a chain of float32 operators."""

    @staticmethod
    def forward(ctx, x, _shape, weight, _eps):
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, grad):
        x, weight, _ = ctx.saved_tensors
        return torch.empty_like(x), None, torch.empty_like(weight), None


def fused_dropout(x, share, training=True):
    """A GPU keeps a mask of one byte for each value, and a CPU one in the compute type."""
    return torch.native_dropout(x, share, training)[0] if share else x


class StandIn(Device):
    """A GPU's shapes and choices, on fake CPU tensors."""

    kind, scored_multiple = Gpu.kind, Gpu.scored_multiple

    def mesh(self, layout, model):
        return build_mesh(layout, model.num_key_value_heads, "cpu")

    def attention(self, positions, ends, window, span):
        return EqualLengths(self.seq_len)


def plan_of(case):
    """A case is devices (`8xH100`, `2xCPU`) and then words, such as `size=8B full`."""
    devices, *words = case.split()
    overrides = "--unset training,model,parallelism --training.dataset c4 --model.name llama3"
    for word in words:
        name, _, value = word.partition("=")
        overrides += " " + WORDS[name].format(value)
    job = load_job(BASE, ["--compile.no-enable", *overrides.split()])
    count, _, name = devices.partition("x")
    cpu = Hardware("cpu", name, int(count), int(count), 64)
    hardware = cpu if name == "CPU" else named_hardware(devices)
    return make_plan(job, open_model(job.model).architecture, hardware)


def estimated_tensors(plan):
    """The estimate in GiB, without the memory that a GPU's allocator only keeps in its cache."""
    return plan.memory_gib - plan.memory["cached"]


def measure(plan, steps=2):
    """Rank 0's peak in GiB. It takes two steps, as the first has no optimizer state yet."""
    job = resolve(
        plan.job,
        {"training.steps": steps, "lr_scheduler.warmup_steps": 0, "data.share_prefixes": False},
    )
    hardware, strategy = plan.work.hardware, plan.strategy
    shape = (strategy.micro_batch_size * min(strategy.micro_batches, 2), job.training.seq_len)
    zeros = np.zeros(shape, np.int64)
    batch = Batch(zeros, zeros, zeros + np.arange(shape[1]), zeros)
    rank = Rank(0, 0, hardware.count, hardware.per_node, "")
    device = (Device if hardware.kind == "cpu" else StandIn)(job, rank)

    def train():
        trainer = Trainer(ResolvedInputs(job, open_model(job.model), None), device)
        for step in range(steps):
            trainer.train_step(batch, step + 1, 1e-3)

    with ExitStack() as stack:
        if hardware.count > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=hardware.count)
            stack.callback(dist.destroy_process_group)
        if job.compile.enable:
            return profiled_peak(train) / 2**30
        if hardware.kind != "cpu":
            stack.enter_context(mock.patch("torch.nn.functional.rms_norm", FusedNorm.apply))
            stack.enter_context(mock.patch("torch.nn.functional.dropout", fused_dropout))
        return tracked_peak(train) / 2**30


def tracked_peak(train):
    tracker, allocate = Tracker(), Decoder.allocate
    with ExitStack() as stack:

        def allocate_fake(model, place):  # FSDP2 shards only outside the fake mode.
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            stack.enter_context(tracker)
            allocate(model, place)

        stack.enter_context(mock.patch.object(Decoder, "allocate", allocate_fake))
        train()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def profiled_peak(train):
    """The tracker cannot see into compiled kernels: this runs them, and counts allocations."""
    torch.compiler.reset()
    train()
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profiler:
        train()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def main(words):
    errors = []
    print("| case | tracker, GiB | estimate, GiB | error |\n| --- | --- | --- | --- |")
    for case in CASES:
        if all(word in case for word in words):
            plan = plan_of(case)
            peak = measure(plan)
            estimate = estimated_tensors(plan)
            errors.append(estimate / peak - 1)
            print(f"| {case} | {peak:.2f} | {estimate:.2f} | {errors[-1]:+.1%} |", flush=True)
    print(f"\n{len(errors)} cases, from {min(errors):+.1%} to {max(errors):+.1%}")
    return max(map(abs, errors)) > 0.1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
