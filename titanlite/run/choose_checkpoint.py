"""The checkpoint that `--step` or `initial_load_path` names, checked against the job's model."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from titanlite.errors import JobError
from titanlite.models.source import base_fingerprint
from titanlite.run.checkpoints import catalog
from titanlite.run.checkpoints.identity import differences, identity
from titanlite.run.folder import RunFolder
from titanlite.run.inputs import Inputs

log = logging.getLogger(__name__)

Step = int | Literal["best"] | None

# A new run may train the same weights for another context length.
MAY_CHANGE = ("max_position_embeddings", "rope_theta", "rope_scaling", "initializer_range")


def add_step_argument(parser: argparse.ArgumentParser) -> None:
    def step(text: str) -> Step:
        return "best" if text == "best" else int(text)

    about = (
        "the checkpoint to use (default: the latest, or the best with validation.patience); "
        "0 is the model before training"
    )
    parser.add_argument("--step", type=step, metavar="N|best", help=about)


def chosen_checkpoint(inputs: Inputs, step: Step) -> catalog.Saved | None:
    """The checkpoint for `--step`, or None for the weights before training.

    A checkpoint of another model is an error.
    """
    folder = RunFolder(inputs.job)
    if step == 0 and 0 not in catalog.steps_in(folder.checkpoints):
        return None
    if step is None and inputs.job.validation.patience and catalog.best_in(folder.checkpoints):
        step = "best"  # That is the step which the run itself exports.
    saved = catalog.find(folder.checkpoints, step)
    if saved is None:
        if folder.result.exists() or any(record["step"] for record in folder.logged_steps()):
            raise JobError(
                f"The run in {folder.path} has trained, but {folder.checkpoints} holds no "
                "checkpoint. Wait for its first one, or name its exported model in "
                "model.pretrained or lora.adapter. For the initial weights, set job.dump_folder "
                "to a new folder."
            )
        log.warning("%s has no checkpoint yet: using the initial weights.", folder.checkpoints)
        return None
    if folder.job_file.exists():  # Otherwise the folder is only a place to export to.
        folder.refuse_another_runs_checkpoints(saved)
    if lines := _model_differences(inputs, saved):
        raise JobError(
            f"{saved.path} was not trained on this job's model:\n{lines}Use the run's own "
            f"settings, which are in {folder.job_file}."
        )
    old = saved.progress["job"]
    if step == "best" and not (old["checkpoint"]["keep_best"] or old["validation"].get("patience")):
        _refuse_if_best_was_not_kept(folder, saved)
    log.info("Using %s", saved.path)
    return saved


def _refuse_if_best_was_not_kept(folder: RunFolder, best_kept: catalog.Saved) -> None:
    losses = {
        record["step"]: record["validation_loss"]
        for record in folder.logged_steps()
        if record["step"] and record.get("validation_loss") is not None
    }
    best = min(losses, key=losses.__getitem__, default=best_kept.step)
    if best not in catalog.steps_in(folder.checkpoints):
        raise JobError(
            f"The lowest validation loss was at step {best}, which was not kept because "
            f"checkpoint.keep_best was off. For the best checkpoint that is left, use --step "
            f"{best_kept.step}."
        )


def initial_checkpoint(inputs: Inputs, path: str) -> catalog.Saved:
    """The checkpoint that a new run starts from. It must be of the job's model."""
    if not Path(path, catalog.MANIFEST).is_file():
        raise JobError(
            f"checkpoint.initial_load_path: {path} holds no checkpoint of titanlite's. Name a "
            "run's checkpoint/step-N folder, or a Hugging Face folder in model.pretrained."
        )
    saved = catalog.Saved.at(path)
    ignored = [f"model.config.{field}" for field in MAY_CHANGE]
    if inputs.architecture.learned_positions:  # They have a weight for each position.
        ignored.remove("model.config.max_position_embeddings")
    if not inputs.job.lora.enabled:
        ignored.append("base")  # The checkpoint replaces every weight of the base.
    if lines := _model_differences(inputs, saved, ignored):
        raise JobError(
            f"checkpoint.initial_load_path: {path} was not trained on this job's model:\n{lines}"
            "Use that run's [model] and [lora]. To add or drop LoRA or a score head, run "
            "`titanlite export` on it (with --merge for an adapter), and name its export/ in "
            "model.pretrained."
        )
    return saved


def _model_differences(inputs: Inputs, saved: catalog.Saved, ignored: Sequence[str] = ()) -> str:
    job = inputs.job
    counted: tuple[str, ...] = ("model.config.", "lora.rank", "lora.alpha", "lora.targets")
    if job.lora.enabled and not job.model.pretrained:
        counted += ("debug.seed",)  # The frozen base's random weights come from the seed.
    keys = identity(job, inputs.architecture)
    keys = {k: v for k, v in keys.items() if k.startswith(counted) and k not in ignored}
    # Hashing the base may need a download, so do it only if the base may have changed.
    old = saved.progress["job"]["model"]
    renamed = (job.model.pretrained, job.model.revision) != (old["pretrained"], old["revision"])
    if "base" not in ignored and (renamed or (job.lora.enabled and not inputs.source.revision)):
        keys["base"] = base_fingerprint(inputs.source)
    # A run on token ids had no tokenizer, so any tokenizer may be named for it now.
    retokenized = job.model.hf_assets_path != old["hf_assets_path"]
    retokenized |= job.model.add_tokens != old.get("add_tokens", [])
    if retokenized and inputs.tokenizer and saved.progress["identity"].get("tokenizer"):
        keys["tokenizer"] = inputs.tokenizer.fingerprint
    # A checkpoint that is older than score heads has no such key, and has a language head.
    labels = inputs.architecture.score_labels
    if labels and "model.config.score_labels" not in saved.progress["identity"]:
        return f"  model.config.score_labels: None there, {labels!r} here\n"
    return differences(job, keys, saved)
