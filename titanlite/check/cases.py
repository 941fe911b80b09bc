"""The paths that the check tries, each as a job file.

Compiling takes most of the check's time on a GPU, so few cases are compiled and some of those try
two features at once.
"""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from titanlite.check.inputs import BATCH_SIZE, SEQ_LEN, STEPS

WINDOW = {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1}


@dataclass(frozen=True)
class Work:
    """The settings that decide what a job computes. Cases with equal work share a reference."""

    data: str = "packed"
    lora: bool = False
    window: bool = False
    optimizer: str = "AdamW"


@dataclass(frozen=True)
class Case:
    """The work, and how it is computed. The defaults describe a reference run on the CPU."""

    name: str
    work: Work = Work()
    device: str = "cpu"
    precision: str = "float32"
    """`float32`, `bfloat16` or `float8`."""
    compiled: bool = False
    recomputation: str = "none"
    shares_prefixes: bool = False
    replicas: int = 1
    shards: int = 1
    tensor_parallel: int = 1
    skipped: str = ""
    """Why this machine cannot run the case, if it cannot."""

    @property
    def ranks(self) -> int:
        return self.replicas * self.shards * self.tensor_parallel

    @property
    def coarsest_type(self) -> str:
        """The least precise type that the case computes in. On a GPU, Muon uses bfloat16."""
        rounds = self.work.optimizer == "Muon" and self.device != "cpu"
        return "bfloat16" if rounds and self.precision == "float32" else self.precision

    def job(self, inputs: Path, dump_folder: Path) -> dict[str, Any]:
        """The job file's content. `inputs` is the folder that `write_inputs` has filled."""
        work = self.work
        return {
            "job": {"dump_folder": str(dump_folder), "device": self.device},
            "model": {
                "pretrained": str(inputs / "model"),
                "config": WINDOW if work.window else {},
                "converters": ["float8"] if self.precision == "float8" else [],
            },
            "training": {
                "dataset": str(inputs / f"{work.data}.jsonl"),
                "seq_len": SEQ_LEN,
                "steps": STEPS,
                "global_batch_size": BATCH_SIZE,
                "local_batch_size": 2,
                "mixed_precision_param": "float32" if self.precision == "float32" else "bfloat16",
            },
            "data": {"share_prefixes": self.shares_prefixes},
            "lora": {"adapter": str(inputs / "adapter")} if work.lora else {},
            # With the usual tiny eps, AdamW's first updates are the gradient's signs, which
            # rounding flips. With this one they are nearly proportional to the gradient.
            "optimizer": {"name": work.optimizer, "lr": 0.02, "eps": 0.01},
            "parallelism": {
                "data_parallel_replicate_degree": self.replicas,
                "data_parallel_shard_degree": self.shards,
                "tensor_parallel_degree": self.tensor_parallel,
            },
            "activation_checkpoint": {"mode": self.recomputation, "selective_ac_option": "op"},
            "compile": {"enable": self.compiled},
            "checkpoint": {"export_dtype": "float32"},
        }


def cases_for(device: str, ranks: int, has_bfloat16: bool, has_float8: bool) -> list[Case]:
    """Every case for `ranks` devices of one kind, with those that they cannot run marked."""
    gpu, lora = device != "cpu", Work(lora=True)
    usual = "bfloat16" if gpu and has_bfloat16 else "float32"
    no_bfloat16 = "" if has_bfloat16 else "this device has no bfloat16"
    no_float8 = no_bfloat16 or ("" if has_float8 else "this device has no float8")
    no_compiler = "" if gpu or shutil.which(os.environ.get("CXX", "g++")) else "g++ is missing"
    no_peers = "" if ranks > 1 else "there is one device"
    packed = "flex attention" if gpu else "packed examples"

    def case(name: str, work: Work | None = None, **fields: Any) -> Case:
        """Unless `fields` says otherwise, the case runs as a job on this device does by default."""
        default = Case(name, work or Work(), device, usual, compiled=gpu, shares_prefixes=True)
        return replace(default, **fields)

    plain: dict[str, Any] = {"precision": "float32", "compiled": False}
    half: dict[str, Any] = {"precision": "bfloat16", "skipped": no_bfloat16}
    return [
        case(packed, **plain) if gpu else case(packed, **half),
        case(packed, compiled=True, skipped=no_compiler),
        case("whole-sequence attention", Work(data="whole"), **half),
        case("sliding window", Work(window=True), **plain if gpu else half),
        case("shared prefixes", Work(data="shared", window=True), **plain),
        case("selective recomputation", recomputation="selective", **plain),
        case("LoRA, full recomputation", lora, recomputation="full"),
        case(
            "LoRA, selective recomputation",
            lora,
            precision="float8",
            recomputation="selective",
            skipped=no_float8,
        ),
        case("full training", precision="float8", skipped=no_float8),
        case("Muon", Work(optimizer="Muon"), **plain if gpu else half),
        case("replicas", replicas=ranks, skipped=no_peers, **plain),
        case("FSDP2", shards=ranks, skipped=no_peers),
        case(
            "tensor parallelism, LoRA",
            lora,
            tensor_parallel=2,
            shards=max(1, ranks // 2),
            skipped=no_peers,
        ),
    ]
