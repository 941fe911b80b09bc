"""Measure a checkpoint's loss on the job's validation set.

    titanlite eval job.toml --step best

It runs on the job's devices. It prints the loss, the perplexity and the number of tokens scored,
and for conversations the share of answers in which every token is right.
"""

import argparse
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

from titanlite.config.schema import Job
from titanlite.errors import JobError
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
    from titanlite.run.setup import on_device
    from titanlite.run.trainer import Trainer

    with _quiet_stdout(), on_device(job, training=False) as (setup, device):
        saved = chosen_checkpoint(setup.inputs, args.step)
        trainer = Trainer(setup.inputs, device)
        trainer.load(saved)
        score = trainer.validate(setup.corpus)
    if device.rank.rank:
        return
    perplexity = math.exp(min(score.loss, 700))
    result = {"loss": score.loss, "perplexity": perplexity, "tokens": score.items, **score.metrics}
    if score.accuracy is not None:
        result["accuracy"] = score.accuracy
    lines = (f"{name:12}{round(value, 4):,}" for name, value in result.items())
    print(json.dumps(result) if args.json else "\n".join(lines))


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
