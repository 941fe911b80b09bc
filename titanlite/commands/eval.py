"""Measure a checkpoint's loss on the job's validation set.

    titanlite eval job.toml --step best

It runs on the job's devices, and prints the loss and the objective's metrics. For conversations it
also gives the share of answers in which every token is right. For a classifier, or answers that
are labels, it adds the commonest label's share, macro F1, each class and a confusion matrix.
"""

import argparse
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from titanlite.config.schema import Job
from titanlite.errors import JobError, printable
from titanlite.launcher import launch
from titanlite.run.choose_checkpoint import add_step_argument, chosen_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(job: Job, args: argparse.Namespace) -> int:
    if not job.validation.has_data:
        raise JobError(
            "The job has no validation data. Set validation.dataset, validation.split or "
            "validation.holdout."
        )
    job = job.updated(validation={"enable": True}, job={"restart": False})
    options = ["--json"] * args.json + [f"--step={args.step}"] * (args.step is not None)
    return launch(
        job, ["eval", args.job_file, *args.overrides, *options], lambda: _score(job, args)
    )


def _score(job: Job, args: argparse.Namespace) -> None:
    from titanlite.run.label_scores import label_scores
    from titanlite.run.score_reference import score_reference
    from titanlite.run.setup import on_device
    from titanlite.run.trainer import Trainer

    with _quiet_stdout(), on_device(job, training=False) as (setup, device):
        saved = chosen_checkpoint(setup.inputs, args.step)
        trainer = Trainer(setup.inputs, device)
        trainer.load(saved)
        score_reference(trainer, setup, saved)
        score = trainer.validate(setup.corpus)
        labels = label_scores(trainer, setup.corpus)
    if device.rank.rank:
        return
    unit = trainer.objective.unit
    result: dict[str, Any] = {"loss": score.loss}
    if unit == "tokens":
        result["perplexity"] = math.exp(min(score.loss, 700))
    result |= {unit: score.items, **score.metrics}
    if score.accuracy is not None:
        result["accuracy"] = score.accuracy
    result |= labels
    print(json.dumps(result) if args.json else _as_text(result))


def _as_text(result: dict[str, Any]) -> str:
    figures = {name: value for name, value in result.items() if isinstance(value, int | float)}
    width = max(map(len, figures)) + 2
    text = "\n".join(f"{name:{width}}{round(value, 4):,}" for name, value in figures.items())
    if "per_class" in result:
        text += "\n\n" + _table("class", result["per_class"])
        text += "\n\n" + _table("true \\ predicted", result["confusion"])
    return text


def _table(corner: str, rows: dict[str, dict[str, float]]) -> str:
    cells = [[corner, *next(iter(rows.values()))]]
    for name, row in rows.items():
        cells.append(
            [name, *(f"{v:,}" if isinstance(v, int) else f"{v:.3f}" for v in row.values())]
        )
    cells = [[printable(cell) for cell in line] for line in cells]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, values, others)]) for name, *values in cells
    )


@contextmanager
def _quiet_stdout() -> Iterator[None]:
    """Send stdout to stderr. Gloo, NCCL and Neuron's compiler would print among the results."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
