"""Runs each case as a `titanlite train` command of its own, so that no failure ends another."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from titanlite.check.cases import Case
from titanlite.check.compare import TOLERANCES, Errors, errors_of

HANG_SECONDS = 300
OK, MISMATCH, FAILED, SKIPPED = "ok", "MISMATCH", "FAILED", "skipped"


class CommandFailed(Exception):
    """The message names the command's log and quotes the error in it."""


@dataclass(frozen=True)
class Result:
    case: Case
    verdict: str
    errors: Errors | None = None
    reason: str = ""
    """Why the case did not pass, if it did not."""


def run_cases(cases: list[Case], folder: Path, parallel: int) -> Iterator[Result]:
    """Give each case's result, in order. `write_inputs` must have filled `folder`."""
    pool = ThreadPoolExecutor(parallel)
    try:
        # The references are first in the queue, so a case never waits for one that cannot start.
        works = dict.fromkeys(case.work for case in cases if not case.skipped)
        references = {
            work: pool.submit(_train, Case("reference", work), folder, f"reference-{number}")
            for number, work in enumerate(works, 1)
        }

        def run_case(number: int, case: Case) -> Result:
            if case.skipped:
                return Result(case, SKIPPED, reason=case.skipped)
            try:
                run = _train(case, folder, f"case-{number}")
                errors = errors_of(run, references[case.work].result(), folder)
            except CommandFailed as failure:
                return Result(case, FAILED, reason=str(failure))
            if errors.within(TOLERANCES[case.coarsest_type]):
                return Result(case, OK, errors)
            return Result(case, MISMATCH, errors, f"see {run}.toml")

        numbered = list(enumerate(cases, 1))
        started = {n: pool.submit(run_case, n, case) for n, case in numbered if case.ranks == 1}
        # Jobs with several ranks take turns: NCCL can deadlock when two of them share the GPUs.
        for number, case in numbered:
            yield started[number].result() if number in started else run_case(number, case)
    finally:
        pool.shutdown(cancel_futures=True)


def measure_rates(device: str, ranks: int, folder: Path) -> dict[str, float]:
    """One device's rates, or with several ranks the link's. `rates.py` describes them."""
    output = folder / f"rates-{ranks}.json"
    arguments = ["titanlite.check.rates", device, str(ranks), str(output)]
    _run_module(arguments, {}, output.with_suffix(".log"))
    return json.loads(output.read_text())


def _train(case: Case, folder: Path, name: str) -> Path:
    """Returns the run's folder. Its job file and its log lie beside it."""
    run, job_file = folder / name, folder / f"{name}.toml"
    job_file.write_text(tomli_w.dumps(case.job(folder, run)), encoding="utf-8")
    variables = {
        "NGPU": str(case.ranks),
        "TITANLITE_CACHE": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",
        # Inductor would start a compiler for each core, in every one of the jobs.
        "TORCHINDUCTOR_COMPILE_THREADS": os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "1"),
        "SLURM_JOB_NUM_NODES": "1",  # Only this node of an allocation is checked.
    }
    _run_module(["titanlite", "train", str(job_file)], variables, folder / f"{name}.log")
    return run


def _run_module(arguments: list[str], variables: dict[str, str], log: Path) -> None:
    with log.open("wb") as output:
        try:
            status = subprocess.call(
                [sys.executable, "-m", *arguments],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=HANG_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise CommandFailed(f"it had not ended after {HANG_SECONDS} s; see {log}") from None
    if status:
        raise CommandFailed(f"{_cause(log.read_text(errors='replace'), status)}; see {log}")


def _cause(output: str, status: int) -> str:
    """The last line that starts with an error's name. Hints and warnings often follow that line."""
    errors = re.findall(r"^(?:error|[\w.]*(?:Error|Exception)): .*", output, re.MULTILINE)
    return errors[-1][:300] if errors else f"it ended with status {status}"
