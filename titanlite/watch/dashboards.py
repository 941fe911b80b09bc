"""TensorBoard and Weights & Biases. A resumed run continues the same curves."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from titanlite.config.schema import Job
from titanlite.watch.metrics_file import Record, Write

log = logging.getLogger(__name__)

WANDB_TIMEOUT_SECONDS = 30


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    # TensorBoard hides what earlier event files hold from `purge_step` on.
    purge_step = first_step + 1 if first_step else 0
    with SummaryWriter(str(folder), purge_step=purge_step, flush_secs=10) as writer:

        def write(record: Record) -> None:
            for key, value in _scalars(record).items():
                writer.add_scalar(key, value, record["step"])

        yield write


@contextmanager
def weights_and_biases(job: Job, first_step: int) -> Iterator[Write]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    folder = Path(job.job.dump_folder)
    options: dict[str, Any] = {
        "id": _wandb_run_id(folder / "wandb" / "run-id", resuming=first_step > 0),
        "resume": "allow",
        "project": os.environ.get("WANDB_PROJECT", "titanlite"),
        "name": os.environ.get("WANDB_NAME", folder.resolve().name),
        "dir": os.environ.get("WANDB_DIR", folder),
        "config": job.model_dump(),
        # By default wandb uploads everything that is printed, and waits for that without limit.
        "settings": {
            "console": "off",
            "quiet": True,
            "init_timeout": WANDB_TIMEOUT_SECONDS,
            "finish_timeout": WANDB_TIMEOUT_SECONDS,
        },
    }
    try:
        run = wandb.init(**options)
    except wandb.Error as error:
        log.warning("Weights & Biases logs offline, for `wandb sync` to upload later: %s", error)
        run = wandb.init(**options, mode="offline")
    # wandb cannot overwrite a step. Steps that are repeated after a kill have the same values.
    first_new_step = run.step

    def write(record: Record) -> None:
        if record["step"] >= first_new_step:
            run.log(_scalars(record), step=record["step"], commit=True)

    try:
        yield write
    except BaseException:
        run.finish(exit_code=1)
        raise
    run.finish()


def _wandb_run_id(path: Path, resuming: bool) -> str:
    if not (resuming and path.exists()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
    return path.read_text()


def _scalars(record: Record) -> Record:
    return {key: value for key, value in record.items() if key != "step" and value is not None}
