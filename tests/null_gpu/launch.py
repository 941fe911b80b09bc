"""Starts a Python program on the null GPU, and reads what was counted."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.null_gpu.build import driver_folder
from tests.null_gpu.cards import CARDS

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Report:
    status: int
    output: str
    """What the program printed, if it was captured."""
    total: dict
    """The counts of the whole process, and its peaks: `allocated_gib` and `reserved_gib`."""
    steps: list[dict]
    """The counts from each call of the step function to the next, so without the last step."""


def run(
    program,
    card="H100",
    *,
    ranks=1,
    per_node=8,
    cards=1,
    memory_mib=None,
    taken_mib=0,
    step=None,
    kernels=False,
    capture=True,
    checkout=None,
    env=None,
    cwd=None,
):
    """Run `program`, which is what would follow `python`: `["-m", "titanlite", "train", ...]`.

    With several `ranks`, the program runs alone as rank 0 of that many. With several `cards`, it
    sees that many and may start ranks of its own. `taken_mib` is memory that the card reports as
    free but cannot give, as if another program had just taken it.

    `step` names the function that takes a step, by default titanlite's. With `kernels`, each step
    also lists every kernel's FLOPs and bytes. titanlite is imported from `checkout`.
    """
    folder, checkout = driver_folder(), Path(checkout or HERE.parents[1])
    if step is None:  # The trainer's package has had two names.
        package = next(checkout.glob("titanlite/*/trainer.py")).parent.name
        step = f"titanlite.{package}.trainer:Trainer.train_step"
    described = CARDS[card]._asdict() | {"count": max(cards, min(ranks, per_node))}
    described["memory_mib"] = memory_mib or described["memory_mib"]
    described["taken_mib"] = taken_mib
    variables = {f"NULL_GPU_{field.upper()}": str(value) for field, value in described.items()}
    variables |= {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / f"inductor-{card}"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Otherwise the allocator of torch 2.13 and later asks NVML, which has no stand-in.
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
        "PYTHONPATH": f"{HERE / 'startup'}:{checkout}",
    }
    if ranks > 1:
        place = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "NULL_GPU_ALONE": 1}
        place |= {"LOCAL_WORLD_SIZE": described["count"], "MASTER_ADDR": "127.0.0.1"}
        variables |= {name: str(value) for name, value in place.items()}
    with tempfile.NamedTemporaryFile("r") as counts, tempfile.TemporaryDirectory() as cache:
        # Values from here, such as DPO's reference, must not reach the cache of real runs.
        variables["TITANLITE_CACHE"] = cache
        settings = json.dumps({"report": counts.name, "step": step, "kernels": kernels})
        done = subprocess.run(
            [sys.executable, HERE / "inside", settings, *program],
            env=os.environ | variables | (env or {}),
            cwd=cwd,
            stdout=subprocess.PIPE if capture else None,
            stderr=subprocess.STDOUT if capture else None,
            text=True,
        )
        found = json.loads(counts.read() or '{"total": {}, "steps": []}')
    return Report(done.returncode, done.stdout or "", **found)
