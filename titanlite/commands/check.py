"""Test this machine: train tiny jobs on its devices and compare them with the CPU.

    titanlite check

It tries each attention kernel, precision and layout that the machine can run, and measures the
matmul rate and the bandwidths, which `plan` and `train` then use. It takes a few minutes and
downloads nothing. The exit status is 0 only if every path that ran matches the CPU. $NGPU sets how
many devices take part.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from titanlite.backends.hardware import Hardware
from titanlite.backends.measured import MeasuredRates, save_rates
from titanlite.config.schema import Job
from titanlite.cores import allowed_cores
from titanlite.errors import JobError, RunError
from titanlite.launch.ranks import started_as_rank
from titanlite.launcher import rank_count

TAKES_JOB = False
GIB_FOR_A_JOB = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: a GPU if any"
    )
    parser.add_argument(
        "--serial",
        action="store_true",
        help="run one job at a time, for a GPU that admits only one process",
    )


def run(args: argparse.Namespace) -> None:
    if started_as_rank():
        raise JobError("titanlite check starts its own ranks. Run it once, without a launcher.")
    import torch

    from titanlite.backends.choose import find_hardware

    job = Job().updated(job={"device": args.device})
    hardware = find_hardware(job, rank_count(job))
    if hardware.kind not in ("cpu", "cuda"):
        raise JobError("titanlite check cannot test Trainium. --device cpu tests the host's CPU.")
    print(f"Checking {hardware.count} x {hardware.name} with torch {torch.__version__}.\n")

    folder = Path(tempfile.mkdtemp(prefix="titanlite-check-"))
    try:
        rates, failures = _check(hardware, folder, 1 if args.serial else _parallel_jobs(hardware))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    if failures:
        raise RunError(f"{failures} of the tests failed. Their jobs and logs are in {folder}.")
    shutil.rmtree(folder)
    matmuls = {name: rates[name] for name in rates.keys() & {"float32", "bfloat16"}}
    save_rates(hardware.name, MeasuredRates(matmuls, rates.get("link")))
    print("\nEvery path that ran matches the CPU. Plans on this machine now use these rates.")


def _check(hardware: Hardware, folder: Path, parallel: int) -> tuple[dict[str, float], int]:
    """Print both tables as they fill. Returns the measured rates and the number of failures."""
    from titanlite.check.cases import cases_for
    from titanlite.check.inputs import write_inputs
    from titanlite.check.report import HEADING, rate_line, result_line
    from titanlite.check.run import FAILED, MISMATCH, CommandFailed, measure_rates, run_cases

    on_cpu = hardware.kind == "cpu"  # Any CPU runs two ranks, and emulates the narrow types.
    ranks = max(2, hardware.count) if on_cpu else hardware.count
    rates: dict[str, float] = {}
    failures = 0
    for count in sorted({1, ranks}):  # Nothing else is running yet to disturb the timing.
        try:
            measured = measure_rates(hardware.kind, count, folder)
        except CommandFailed as failure:
            print(f"Measuring on {count} device(s) {FAILED}: {failure}", flush=True)
            failures += 1
            continue
        print(*(rate_line(name, rate) for name, rate in measured.items()), sep="\n", flush=True)
        rates |= measured

    print(f"\nRelative errors against the CPU in float32:\n{HEADING}", flush=True)
    write_inputs(folder)
    has_bfloat16, has_float8 = on_cpu or hardware.bfloat16, on_cpu or "float8" in rates
    cases = cases_for(hardware.kind, ranks, has_bfloat16, has_float8)
    for result in run_cases(cases, folder, parallel):
        print(result_line(result), flush=True)
        failures += result.verdict in (FAILED, MISMATCH)
    return rates, failures


def _parallel_jobs(hardware: Hardware) -> int:
    """A job takes a core, and memory both on the host and on the first device."""
    host_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    room = int(min(host_gib / 2, hardware.memory_gib) / GIB_FOR_A_JOB)
    return max(1, min(allowed_cores(), room))
