"""How far a finished run is from its reference, and how far it may be."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from titanlite.watch.metrics_file import read_metrics


class Errors(NamedTuple):
    """Relative errors. One that cannot be computed, as with a NaN, is infinite."""

    loss: float
    """The largest error in a step's loss."""
    grad_norm: float
    """The largest error in a step's gradient norm."""
    update: float
    """The largest error in the change that training made to one weight tensor."""

    def within(self, limits: "Errors") -> bool:
        return all(error <= limit for error, limit in zip(self, limits, strict=True))


# docs/gpus.md compares these with the errors that rounding and real faults cause.
TOLERANCES = {
    "float32": Errors(loss=1e-4, grad_norm=1e-3, update=2e-3),
    "bfloat16": Errors(loss=2e-3, grad_norm=2e-2, update=0.1),
    "float8": Errors(loss=1e-2, grad_norm=0.1, update=0.6),
}


def errors_of(run: Path, reference: Path, inputs: Path) -> Errors:
    """`run` and `reference` are run folders, and `inputs` has their initial weights."""
    start = _weights(inputs / "model") | _weights(inputs / "adapter")
    ours, theirs = (_weights(f / "export") | _weights(f / "adapter") for f in (run, reference))
    updates = [
        float((ours[name] - weight).norm() / (weight - start[name]).norm())
        if name in ours
        else math.inf
        for name, weight in theirs.items()
    ]
    loss, grad_norm = (_metric_error(run, reference, key) for key in ("loss", "grad_norm"))
    return Errors(loss, grad_norm, _worst(updates))


def _weights(folder: Path) -> dict[str, Tensor]:
    files = folder.glob("*.safetensors")
    return {name: weight for path in files for name, weight in load_file(path).items()}


def _metric_error(run: Path, reference: Path, key: str) -> float:
    ours, theirs = (
        {line["step"]: line.get(key) or math.nan for line in read_metrics(folder / "metrics.jsonl")}
        for folder in (run, reference)
    )
    return _worst(abs(ours.get(step, math.nan) / value - 1) for step, value in theirs.items())


def _worst(errors: Iterable[float]) -> float:
    """The largest error. It is infinite if any is NaN, or if there is nothing to compare."""
    return max((math.inf if math.isnan(error) else error for error in errors), default=math.inf)
