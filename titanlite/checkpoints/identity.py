"""Whether a job continues the run that saved a checkpoint, and if not, what differs."""

import glob
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from titanlite.checkpoints import catalog
from titanlite.checkpoints.catalog import Saved
from titanlite.config.checks import input_paths
from titanlite.config.schema import Job
from titanlite.models.architecture import Architecture

READING_VERSION = 2
"""Raise this in a release that gets other tokens from the same files and settings.

Checkpoints store it; those that do not are of version 1. It lets a run resume after an upgrade,
although the fingerprints of its data and tokenizer have changed.
"""
COPY_SECONDS = 0.25  # A run and its data that were copied together differ in time by a little.

# For each fingerprint: what it means when it changes, and the keys that can be the cause.
_TOKENIZER_KEYS = ("model.hf_assets_path", "model.add_tokens")
_DATA_KEYS = ("training.dataset", "data.", "validation.holdout")
_FINGERPRINTS = {
    "data": ("the training tokens differ", (*_DATA_KEYS, *_TOKENIZER_KEYS)),
    "tokenizer": ("the tokenizer differs", _TOKENIZER_KEYS),
    "base": ("the pretrained weights differ", ("model.pretrained", "model.revision")),
}


def identity(job: Job, architecture: Architecture, **fingerprints: str | None) -> dict[str, Any]:
    """The settings that a resumed run must keep, by dotted key.

    Logging, the layout and paths are left out. Files count by the fingerprints of their content.
    """
    fields = architecture.model_dump(mode="json", include=set(Architecture.model_fields))
    counted: dict[str, Any] = {
        "training": {"seq_len", "global_batch_size", "max_norm", "steps"},
        "data": {"shuffle", "isolate_documents", "truncate"},
        "validation": {"holdout"},
        "lora": {"rank", "alpha", "dropout"} if job.lora.enabled else {"rank"},
        "optimizer": True,
        "lr_scheduler": True,
        "debug": {"seed"},
    }
    keys = _dotted({"model.config": fields, **job.model_dump(include=counted)})
    keys["lora.targets"] = sorted(set(job.lora.targets or ())) if job.lora.enabled else []
    keys["data.mix.weight"] = [part.weight for part in job.data.mix]
    for key, folder, name in [
        ("lora.adapter", job.lora.adapter, "adapter_model.safetensors"),
        ("checkpoint.initial_load_path", job.checkpoint.initial_load_path, catalog.MANIFEST),
    ]:
        if not folder:
            keys[key] = None
        elif (file := Path(folder, name)).is_file():  # It may be deleted once the run has saved.
            keys[key] = "content " + hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    return keys | fingerprints


def with_pinned_values(job: Job, saved: Saved) -> Job:
    """Fill the keys that the job leaves out, and that must not drift, from its checkpoint.

    These are the Hub revisions, the date that chat templates see, and the global batch size.
    """
    old = saved.progress["job"]
    if job.model.pretrained == old["model"]["pretrained"]:
        job = job.filled(model={"revision": old["model"]["revision"]})
    if job.training.dataset == old["training"]["dataset"]:
        job = job.filled(data={"revision": old["data"]["revision"]})
    if job.validation.dataset == old["validation"]["dataset"]:
        job = job.filled(validation={"revision": old["validation"]["revision"]})
    revisions = {part["dataset"]: part["revision"] for part in old["data"]["mix"]}
    dates = {part["dataset"]: part["date"] for part in old["data"]["mix"]}
    mix = [
        part.model_copy(
            update={
                "revision": part.revision or revisions.get(part.dataset),
                "date": part.date or dates.get(part.dataset),
            }
        )
        for part in job.data.mix
    ]
    return job.updated(data={"mix": mix}).filled(
        data={"date": old["data"]["date"]},
        training={"global_batch_size": old["training"]["global_batch_size"]},
    )


def differences(job: Job, identity: dict[str, Any], saved: Saved) -> str:
    """One indented line for each key of `identity` that had another value in the checkpoint."""
    old = saved.progress["identity"]
    ignored = {"training.steps", *changed_by_upgrade(job, identity, saved)}
    if identity.get("training.steps") != old.get("training.steps"):
        ignored |= {"lr_scheduler.warmup_steps", "lr_scheduler.total_steps"}
    lines = []
    for key, value in identity.items():
        if key in ignored or value == old.get(key, value):
            continue
        if key not in _FINGERPRINTS:
            lines.append(f"{key}: {old[key]!r} there, {value!r} here")
            continue
        what, causes = _FINGERPRINTS[key]
        lines += [what, *(f"  {line}" for line in _changed_settings(job, saved, causes))]
        if key != "base" and _read_by_older_release(saved):
            lines += [
                f"  {path} is newer than the checkpoint. If it was only copied, and not edited, "
                f"run: touch {saved.path / catalog.MANIFEST}"
                for path in _newer_files(job, saved, causes)[:1]
            ]
    return "".join(f"  {line}\n" for line in lines)


def changed_by_upgrade(job: Job, identity: dict[str, Any], saved: Saved) -> list[str]:
    """Which of the fingerprints `data` and `tokenizer` differ only because titanlite changed.

    A fingerprint is a hash of tokens, so it cannot say why it changed. The upgrade is the cause if
    the user has changed none of the settings behind it and has edited no file since the save.
    """
    if not _read_by_older_release(saved):
        return []
    old, changed = saved.progress["identity"], []
    for key in ("data", "tokenizer"):
        causes = _FINGERPRINTS[key][1]
        if key == "tokenizer" and not job.model.hf_assets_path:
            causes += ("model.pretrained",)
        differs = key in identity and identity[key] != old.get(key, identity[key])
        if differs and not (
            _changed_settings(job, saved, causes) or _newer_files(job, saved, causes)
        ):
            changed.append(key)
    return changed


def _read_by_older_release(saved: Saved) -> bool:
    return saved.progress.get("reading_version", 1) < READING_VERSION


def _changed_settings(job: Job, saved: Saved, prefixes: tuple[str, ...]) -> list[str]:
    # Validating gives the keys that the checkpoint's release lacked their defaults.
    old = _dotted(Job.model_validate(saved.progress["job"]).model_dump(mode="json"))
    return [
        f"{key}: {old[key]!r} there, {value!r} here"
        for key, value in _dotted(job.model_dump(mode="json")).items()
        if key.startswith(prefixes) and value != old[key]
    ]


def _newer_files(job: Job, saved: Saved, prefixes: tuple[str, ...]) -> list[Path]:
    """The local files behind these keys that were modified after the checkpoint was saved."""
    saved_at = (saved.path / catalog.MANIFEST).stat().st_mtime + COPY_SECONDS
    names = [name for key, name in input_paths(job) if key.startswith(prefixes)]
    return [path for name in names for path in _files(name) if path.stat().st_mtime > saved_at]


def _files(name: str) -> Iterator[Path]:
    for path in matching_paths(name):
        inside = path.rglob("*") if path.is_dir() else [path]
        yield from (file for file in inside if file.is_file() and not file.name.startswith("."))


def matching_paths(name: str) -> list[Path]:
    """The file or folder of this name, or else the matches of this glob. A Hub id gives none."""
    found = glob.glob(glob.escape(name)) or glob.glob(name, recursive=True)  # noqa: PTH207
    return [Path(path) for path in found]


def _dotted(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{name}.{k}": v for name, keys in sections.items() for k, v in keys.items()}
