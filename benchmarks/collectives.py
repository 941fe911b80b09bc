"""Count the collectives and bytes of one training step, ours and torchtitan's, layout by layout.

python benchmarks/collectives.py --peers PYTHON

Each tool's own trainer runs as rank 0 on PyTorch's fake process group, on the CPU. Bytes are what
one rank sends round a ring. Every step of ours reports its loss and looks for a stop signal.
torchtitan is counted twice: on a step that it logs, and on one that it does not. The exit status
is 1 if any count of ours is above the logged step's.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEGREES = ("data_parallel_replicate_degree", "data_parallel_shard_degree", "tensor_parallel_degree")
LAYOUTS = {
    "replicate": (4, 1, 1),
    "FSDP": (1, 4, 1),
    "HSDP": (2, 2, 1),
    "TP": (1, 1, 2),
    "FSDP x TP": (1, 2, 2),
}
CASES = [(layout, micro_batches) for layout in LAYOUTS for micro_batches in (1, 4)]
MODEL = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 768,
    "vocab_size": 2048,
    "rope_theta": 500000.0,
}
SEQ_LEN = 64
WARM_STEPS = 2  # DistributedDataParallel rebuilds its buckets in the second step.


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.total = {"collectives": 0, "bytes": 0}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # Let it turn into plain operations, which come back here.
        result = op(*args, **(kwargs or {}))
        name = op.__name__.replace("_", "")
        ranks = _group_size(op, args) if op.namespace in ("c10d", "_c10d_functional") else 1
        if ranks > 1:
            tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
            whole, passes = max(t.nbytes for t in tensors), 2 if "allreduce" in name else 1
            self.total["collectives"] += 1
            self.total["bytes"] += whole * passes * (ranks - 1) // ranks
        return result


def _group_size(op, args) -> int:
    for argument, value in zip(op._schema.arguments, args, strict=False):
        if argument.name == "process_group":
            return dist.ProcessGroup.unbox(value).size()
        if argument.name == "group_name":
            named = isinstance(value, str)
            return (dist.distributed_c10d._resolve_process_group(value) if named else value).size()
    return 1  # Waiting for a result is no collective.


def settings(layout: str, micro_batches: int) -> dict:
    """The keys that both tools share."""
    replicas, shards, _ = degrees = LAYOUTS[layout]
    return {
        "parallelism": dict(zip(DEGREES, degrees, strict=True)),
        "activation_checkpoint": {"mode": "none"},
        "training": {
            "seq_len": SEQ_LEN,
            "steps": 1000,
            "local_batch_size": 1,
            "global_batch_size": replicas * shards * micro_batches,
            # torchtitan has no mixed precision under TP alone.
            "mixed_precision_param": "float32" if layout == "TP" else "bfloat16",
        },
    }


def titanlite_step(sections: dict, micro_batches: int):
    from titanlite.backends.device import Device
    from titanlite.config.load import job_from
    from titanlite.config.resolved import resolve
    from titanlite.data.batch import Batch
    from titanlite.launch.ranks import Rank
    from titanlite.models.source import open_model
    from titanlite.parallel.peers import Peers
    from titanlite.run.inputs import ResolvedInputs
    from titanlite.run.trainer import Trainer

    sections["training"]["dataset"] = "python_docs"
    job = job_from(sections | {"model": {"flavor": "debugmodel", "config": MODEL}})
    job = resolve(job, {"lr_scheduler.warmup_steps": 0, "compile.enable": False})
    device = Device(job, Rank(world_size=dist.get_world_size()))
    trainer = Trainer(ResolvedInputs(job, open_model(job.model), None), device)
    trainer.load(None)
    with mock.patch("titanlite.parallel.peers.host_group", lambda _: dist.group.WORLD):
        hosts = device.peers = Peers(1)
    positions = torch.arange(SEQ_LEN).repeat(micro_batches, 1).numpy()
    input_ids = positions + torch.arange(micro_batches)[:, None].numpy()  # They share no start.
    batch = Batch(input_ids, input_ids, positions, positions * 0)
    return lambda: (hosts.any(False), trainer.train_step(batch, 1, 1e-3))


def torchtitan_step(sections: dict, micro_batches: int, log_freq: int):
    from peers.titan import build

    job = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    job |= {"debug.seed": 0, "metrics.log_freq": log_freq}
    trainer = build(MODEL, job, torch.arange(SEQ_LEN)[None])
    if not trainer.parallel_dims.fsdp_enabled and trainer.parallel_dims.dp_replicate_enabled:
        trainer.model_parts[0].register_comm_hook(None, _reduce)
    batches, trainer.step = trainer.batch_generator(trainer.dataloader), 2
    return lambda: trainer.train_step(batches)


def _reduce(state, bucket):
    """What DistributedDataParallel does unaided, but the fake group's futures hold no tensor."""
    dist.all_reduce(bucket.buffer())
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


STEPS = {
    "titanlite": titanlite_step,
    "torchtitan, logged": partial(torchtitan_step, log_freq=1),
    "torchtitan, not logged": partial(torchtitan_step, log_freq=1000),
}


def count(tool: str, layout: str, micro_batches: int) -> dict:
    replicas, shards, degree = LAYOUTS[layout]
    ranks = replicas * shards * degree
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    step = STEPS[tool](settings(layout, micro_batches), micro_batches)
    for _ in range(WARM_STEPS):
        step()
    with Traffic() as traffic:
        step()
    dist.destroy_process_group()
    return traffic.total


def count_in(python: str, tool: str) -> list[dict]:
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([python, __file__, "--tool", tool], env=on_cpu, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", default=sys.executable, help="a Python that has torchtitan")
    parser.add_argument("--tool", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.tool:
        print(json.dumps([count(args.tool, *case) for case in CASES]))
        return 0

    columns = [count_in(sys.executable if t == "titanlite" else args.peers, t) for t in STEPS]
    print(f"| layout | micro-batches | {' | '.join(STEPS)} |\n{'| --- ' * (2 + len(STEPS))}|")
    for (layout, micro_batches), *counts in zip(CASES, *columns, strict=True):
        cells = (f"{n['collectives']} / {n['bytes']:,}" for n in counts)
        print(f"| {layout} | {micro_batches} | {' | '.join(cells)} |")
    ours, logged, _ = columns
    return int(any(a[key] > b[key] for a, b in zip(ours, logged, strict=True) for key in a))


if __name__ == "__main__":
    sys.exit(main())
