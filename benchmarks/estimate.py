"""Estimate a step's time on an H100, from the FLOPs, bytes and launches on the null GPU.

python benchmarks/estimate.py [RUN ...] [--kernels] [--checkout FOLDER]

It takes a Python with a CUDA build of torch, and no GPU. Its speeds are only estimates.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import workloads
from measure import job_file
from step_time import seconds_by_part

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.null_gpu.launch import run

PARTS = ("matmuls", "adapters", "pointwise", "attention", "launches")
# Each run's workload, the keys that it changes, and the length of its examples.
RUNS = {
    "a": (workloads.shapes, {}, 512),
    "a-float8": (workloads.shapes, workloads.FLOAT8, 512),
    "a-24gib": (workloads.shapes, {"job.memory_gib": 24}, 512),
    "b": (workloads.pretraining, {}, 8192),
    "b-float8": (workloads.pretraining, workloads.FLOAT8, 8192),
}


def estimate(name: str, folder: Path, args: argparse.Namespace) -> None:
    describe, changes, example_length = RUNS[name]
    workload = describe(argparse.Namespace(small=False, gpu=True))
    workload.prepare(folder)
    settings = workload.runs[0].settings | changes | {"training.steps": 4}
    program = ["-m", "titanlite", "train", job_file(settings, folder / "job.toml"), *args.overrides]
    report = run(program, kernels=True, checkout=args.checkout, cwd=folder)
    if report.status:
        print(f"| {name} | {report.output.strip().splitlines()[-1]} |")
        print(report.output, file=sys.stderr)
        return

    step = report.steps[-1]
    parts = seconds_by_part(step, example_length)
    tokens = settings["training.seq_len"] * settings["training.global_batch_size"]
    cells = [name, f"{tokens / parts.total():,.0f}", *(f"{1e3 * parts[p]:.0f}" for p in PARTS)]
    cells += [f"{step['launches']:,}", f"{report.total['reserved_gib']:.1f}"]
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
    parser.add_argument("--checkout", help="estimate another checkout of titanlite")
    parser.add_argument("--overrides", nargs=argparse.REMAINDER, default=[], help="for each job")
    args = parser.parse_args()
    header = ["run", "estimated tokens/s", *(f"{p}, ms" for p in PARTS), "launches", "reserved GiB"]
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
    for name in args.runs or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            estimate(name, Path(folder), args)


if __name__ == "__main__":
    main()
