"""Write a checkpoint as a Hugging Face model or a PEFT adapter.

    titanlite export job.toml --step best --merge

It runs in one process on the CPU, whichever devices saved the checkpoint, and prints the folders
that it wrote.
"""

import argparse
import logging

from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.run.choose_checkpoint import add_step_argument, chosen_checkpoint
from titanlite.run.folder import RunFolder

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_argument(parser)
    about = "for LoRA, also write export/, with the adapter merged into the base"
    parser.add_argument("--merge", action="store_true", help=about)


def run(job: Job, args: argparse.Namespace) -> None:
    from titanlite.run.export.write import export
    from titanlite.run.open_inputs import open_inputs

    if not (folder := RunFolder(job)).has_checkpoints():
        raise JobError(
            f"{folder.checkpoints} has no checkpoint to export. Train first, with "
            "checkpoint.enable on, or name the run's folder in job.dump_folder."
        )
    inputs = open_inputs(job)
    saved = chosen_checkpoint(inputs, args.step)
    if saved is None:
        raise JobError("Step 0 is the model before training, so there is nothing to export.")
    if args.merge and not job.lora.enabled:
        log.warning("This job has no LoRA adapter, so --merge has nothing to add.")
    print(*export(inputs, saved, args.merge), sep="\n")
