"""Turns the kernels that the null GPU listed into an estimate of their time on an H100.

A kernel takes as long as its FLOPs or its bytes do, whichever is longer, plus a gap. Run this file
to fit the rates again to `results/h100-runs.json`, and to see how far off each run is.
"""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np

MEASURED_RUNS = Path(__file__).parent / "results" / "h100-runs.json"

# FLOPs or bytes in a second. They were fitted once and are frozen, so that estimates compare.
RATES = {"bfloat16": 750e12, "float8": 1410e12, "cudnn attention": 529e12, "bytes": 2.29e12}
# These two are assumed, as no measured run tells them.
LAUNCH_SECONDS = 2e-6
FLEX_SHARE = 0.5  # Of cuDNN's rate.
FLEX_TILE = 128
THIN = 256  # A matmul with a side shorter than this is an adapter's.


def seconds_by_part(step: dict, example_length: int, rates: dict = RATES) -> Counter:
    """`step` is one of a null GPU report's steps. Its examples all have the same length."""
    rates = rates | {"flex attention": FLEX_SHARE * rates["cudnn attention"], "pointwise": math.inf}
    parts = Counter(launches=step["launches"] * LAUNCH_SECONDS)
    for kind, name, flops, moved, count in step["kernels"]:
        part = kind
        if kind == "flex attention":  # A query meets every key up to the end of its own tile.
            flops *= (example_length + FLEX_TILE) / 2
        if kind.endswith("attention"):
            part = "attention"
        elif kind != "pointwise":
            part = "adapters" if min(map(int, name.split(" x "))) < THIN else "matmuls"
        parts[part] += count * max(flops / rates[kind], moved / rates["bytes"])
    return parts


def errors(runs: list[dict], rates: dict) -> np.ndarray:
    """For each measured run, the log of its estimated speed over its measured speed."""
    seconds = [seconds_by_part(run, run["example_length"], rates).total() for run in runs]
    return np.log([run["tokens"] / run["tokens_per_second"] for run in runs]) - np.log(seconds)


def fit(runs: list[dict]) -> dict:
    """The rates with the least squared errors, by Gauss-Newton steps on their logs."""
    rates, nudge = dict(RATES), 1e-4
    for _ in range(20):
        now = errors(runs, rates)
        nudged = [errors(runs, rates | {key: rates[key] * math.exp(nudge)}) for key in rates]
        change = np.linalg.lstsq((np.array(nudged) - now).T / nudge, -now)[0]
        rates = {key: rates[key] * math.exp(by) for key, by in zip(rates, change, strict=True)}
    return rates


def main() -> None:
    runs = json.loads(MEASURED_RUNS.read_text())
    for key, rate in fit(runs).items():
        print(f"{key}: frozen at {RATES[key]:.3g}, fitted {rate:.3g}")
    print("\n| run | measured tokens/s | error | error when left out of the fit |")
    print("| --- | --- | --- | --- |")
    for run in runs:
        others = [other for other in runs if other is not run]
        frozen, left_out = (math.expm1(errors([run], rates)[0]) for rates in (RATES, fit(others)))
        print(f"| {run['name']} | {run['tokens_per_second']:,} | {frozen:+.1%} | {left_out:+.1%} |")


if __name__ == "__main__":
    main()
