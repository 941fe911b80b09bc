"""Whether a job continues the run that saved a checkpoint, and if not, what differs."""

import glob
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from titanlite.config.checks import input_paths
from titanlite.config.schema import Job
from titanlite.models.architecture import Architecture
from titanlite.run.checkpoints import catalog
from titanlite.run.checkpoints.catalog import Saved

READING_VERSION = 2
"""Raise this in a release that reads the same tokenizer files differently.

Checkpoints store it; those that do not are of version 1. It lets a run resume after an upgrade,
although its tokenizer's fingerprint has changed.
"""
COPY_SECONDS = 0.25  # A run and its data that were copied together differ in time by a little.

CompareData = Callable[[str, str | None, float], str]
"""`Corpus.compare`, which answers "same", "read differently" or "other"."""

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
    fields = architecture.model_dump(mode="json", include=set(type(architecture).model_fields))
    counted: dict[str, Any] = {
        "training": {"seq_len", "global_batch_size", "max_norm", "steps"},
        "data": {"shuffle", "isolate_documents", "truncate"},
        "validation": {"holdout"},
        "lora": {"rank", "alpha", "dropout"} if job.lora.enabled else {"rank"},
        "objective": set(type(job.objective).model_fields) - {"folder"},
        "optimizer": True,
        "lr_scheduler": True,
        "debug": {"seed"},
    }
    keys = _dotted({"model.config": fields, **job.model_dump(include=counted)})
    keys["lora.targets"] = sorted(set(adapters.targets)) if (adapters := job.lora.adapters) else []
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

    These are the Hub revisions, the date that chat templates see, the global batch size, the
    objective, a classifier's labels, and which sets are streamed.
    """
    old = saved.progress["job"]
    if job.model.pretrained == old["model"]["pretrained"]:
        job = job.filled(model={"revision": old["model"]["revision"]})
    if job.training.dataset == old["training"]["dataset"]:
        job = job.filled(data={"revision": old["data"]["revision"]})
    if job.validation.dataset == old["validation"]["dataset"]:
        job = job.filled(validation={"revision": old["validation"]["revision"]})
    objective = old.get("objective", {"name": "next_token"})  # Release 0.1.0 had no other.
    job = job.filled(objective={"name": objective["name"]})
    if job.objective.name == "classify":
        job = job.filled(objective={"labels": objective.get("labels")})
    # Release 0.1.0 streamed a set that the disk could not cache. Such a set has lanes.
    streamed = {name.partition(",")[0] for name in saved.progress.get("position", {})}
    if "set 0" in streamed and not job.data.mix:
        job = job.filled(data={"streaming": True})
    revisions = {part["dataset"]: part["revision"] for part in old["data"]["mix"]}
    dates = {part["dataset"]: part["date"] for part in old["data"]["mix"]}
    mix = [
        part.model_copy(
            update={
                "revision": part.revision or revisions.get(part.dataset),
                "date": part.date or dates.get(part.dataset),
                "streaming": (
                    True if part.streaming is None and f"set {n}" in streamed else part.streaming
                ),
            }
        )
        for n, part in enumerate(job.data.mix)
    ]
    return job.updated(data={"mix": mix}).filled(
        data={"date": old["data"]["date"]},
        training={"global_batch_size": old["training"]["global_batch_size"]},
    )


def differences(
    job: Job, identity: dict[str, Any], saved: Saved, compare_data: CompareData | None = None
) -> str:
    """One indented line for each key of `identity` that had another value in the checkpoint."""
    old = saved.progress["identity"]
    changed = {key for key, value in identity.items() if value != old.get(key, value)}
    if compare_data and _compared_data(saved, compare_data) == "other":
        changed.add("data")
    if "training.steps" in changed:  # A run may be extended, and its schedule follows.
        changed -= {"training.steps", "lr_scheduler.warmup_steps", "lr_scheduler.total_steps"}
    changed -= set(changed_by_upgrade(job, identity, saved, compare_data))
    lines = []
    for key in filter(changed.__contains__, identity):
        if key not in _FINGERPRINTS:
            lines.append(f"{key}: {old[key]!r} there, {identity[key]!r} here")
            continue
        what, causes = _FINGERPRINTS[key]
        settings = _changed_settings(job, saved, causes)
        lines += [what, *(f"  {line}" for line in settings)]
        if key != "base" and not settings and "data_files" not in saved.progress:
            lines.append(
                "  a file is newer than the checkpoint. If it was only copied, and not edited, "
                f"run: touch {saved.path / catalog.MANIFEST}"
            )
    return "".join(f"  {line}\n" for line in lines)


def changed_by_upgrade(
    job: Job, identity: dict[str, Any], saved: Saved, compare_data: CompareData | None = None
) -> list[str]:
    """Which of the fingerprints `data` and `tokenizer` differ only because titanlite changed.

    A fingerprint is a hash, so it cannot say why it changed. The upgrade is the cause if the user
    has changed none of the settings behind it, and has edited none of the files.
    """
    changed = []
    if (
        compare_data
        and _compared_data(saved, compare_data) == "read differently"
        and not _changed_settings(job, saved, _FINGERPRINTS["data"][1])
        and not _edited(job, saved, ("chat_template",))
    ):
        changed.append("data")
    source = "model.hf_assets_path" if job.model.hf_assets_path else "model.pretrained"
    old = saved.progress["identity"].get("tokenizer")
    same_tokens = identity.get("data") == saved.progress["identity"].get("data")
    if (
        saved.progress.get("reading_version", 1) < READING_VERSION
        and identity.get("tokenizer", old) != old
        and not _changed_settings(job, saved, (*_TOKENIZER_KEYS, source))
        and (same_tokens or not _edited(job, saved, (source,)))
    ):
        changed.append("tokenizer")
    return changed


def _saved_at(saved: Saved) -> float:
    return (saved.path / catalog.MANIFEST).stat().st_mtime + COPY_SECONDS


def _compared_data(saved: Saved, compare_data: CompareData) -> str:
    stored = saved.progress
    return compare_data(stored["identity"]["data"], stored.get("data_files"), _saved_at(saved))


def _changed_settings(job: Job, saved: Saved, prefixes: tuple[str, ...]) -> list[str]:
    # Validating gives the keys that the checkpoint's release lacked their defaults.
    old_job = with_pinned_values(Job.model_validate(saved.progress["job"]), saved)
    old = _dotted(old_job.model_dump(mode="json"))
    return [
        f"{key}: {old[key]!r} there, {value!r} here"
        for key, value in _dotted(job.model_dump(mode="json")).items()
        if key.startswith(prefixes) and value != old[key]
    ]


def _edited(job: Job, saved: Saved, key_endings: tuple[str, ...]) -> bool:
    """Whether a local file that one of these keys names is newer than the checkpoint."""
    names = [name for key, name in input_paths(job) if key.endswith(key_endings)]
    paths = [path for name in names for path in matching_paths(name)]
    files = [file for path in paths for file in (path, *path.glob("*")) if file.is_file()]
    return any(file.stat().st_mtime > _saved_at(saved) for file in files)


def matching_paths(name: str) -> list[Path]:
    """The file or folder of this name, or else the matches of this glob. A Hub id gives none."""
    found = glob.glob(glob.escape(name)) or glob.glob(name, recursive=True)  # noqa: PTH207
    return [Path(path) for path in found]


def _dotted(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{name}.{k}": v for name, keys in sections.items() for k, v in keys.items()}
