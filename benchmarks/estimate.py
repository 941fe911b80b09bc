"""Estimate a step's time on an H100, from the FLOPs, bytes and launches on the null GPU.

python benchmarks/estimate.py [RUN ...] [--kernels] [--checkout FOLDER]

It takes a Python with a CUDA build of torch, and no GPU. Its speeds are only estimates.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import workloads
from compare import DOLLY, path_or_name
from measure import job_file
from step_time import seconds_by_part

from titanlite.config.schema import Training

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.null_gpu.launch import run

PARTS = ("matmuls", "adapters", "pointwise", "attention", "launches")
LABELS = partial(workloads.laptop, work="labels", examples=1000)
LARGE_STEPS = {"training.global_batch_size": 16}


class Case(NamedTuple):
    workload: Callable
    changes: dict
    example_length: int
    """The mean length of the example that a token is in. Flex attention's FLOPs follow from it."""
    run: str = ""
    """Which of the workload's runs; by default its first."""


RUNS = {
    "a": Case(workloads.shapes, {}, 512),
    "a-mixed": Case(workloads.shapes, {}, 696, "examples of mixed lengths"),
    "a-float8": Case(workloads.shapes, workloads.FLOAT8, 512),
    "a-24gib": Case(workloads.shapes, {"job.memory_gib": 24}, 512),
    "b": Case(workloads.pretraining, {}, 8192),
    "b-float8": Case(workloads.pretraining, workloads.FLOAT8, 8192),
    "labels": Case(LABELS, LARGE_STEPS, 220),
    "labels-unshared": Case(LABELS, LARGE_STEPS | {"data.share_prefixes": False}, 220),
}


def estimate(name: str, folder: Path, args: argparse.Namespace) -> None:
    describe, changes, example_length, label = RUNS[name]
    workload = describe(argparse.Namespace(small=False, gpu=True, dolly=args.dolly))
    workload.prepare(folder)
    settings = next(run.settings for run in workload.runs if label in run.label) | changes
    settings |= {"training.steps": 4, "checkpoint.enable": False}
    program = ["-m", "titanlite", "train", job_file(settings, folder / "job.toml"), *args.overrides]
    report = run(program, kernels=True, checkout=args.checkout, cwd=folder)
    if report.status:
        print(f"| {name} | {report.output.strip().splitlines()[-1]} |")
        print(report.output, file=sys.stderr)
        return

    step = report.steps[-1]
    parts = seconds_by_part(step, example_length)
    tokens = (
        settings.get("training.seq_len", Training().seq_len)
        * settings["training.global_batch_size"]
    )
    cells = [name, f"{tokens / parts.total():,.0f}", *(f"{1e3 * parts[p]:.0f}" for p in PARTS)]
    flops = sum(each[2] * each[4] for each in step["kernels"] if "attention" not in each[0])
    cells += [f"{flops / 1e12:.1f}", f"{step['launches']:,}", f"{report.total['reserved_gib']:.1f}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    if args.kernels:
        show_kernels(step["kernels"], example_length)


def show_kernels(kernels: list, example_length: int) -> None:
    def milliseconds(kernel: list) -> float:
        return 1e3 * seconds_by_part({"launches": 0, "kernels": [kernel]}, example_length).total()

    for kernel in sorted(kernels, key=milliseconds, reverse=True):
        kind, name, _, moved, count = kernel
        print(f"{milliseconds(kernel):8.1f} ms {count:5} x {moved / 1e6:6.0f} MB  {kind}: {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"of {', '.join(RUNS)}")
    parser.add_argument("--kernels", action="store_true", help="list every kernel, slowest first")
    parser.add_argument("--dolly", type=path_or_name, default=DOLLY, help="its rows, for labels")
    parser.add_argument("--checkout", help="estimate another checkout of titanlite")
    parser.add_argument("--overrides", nargs=argparse.REMAINDER, default=[], help="for each job")
    args = parser.parse_args()
    header = ["run", "estimated tokens/s", *(f"{part}, ms" for part in PARTS)]
    header += ["matmul TFLOP", "launches", "reserved GiB"]
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
    for name in args.runs or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            estimate(name, Path(folder), args)


if __name__ == "__main__":
    main()
