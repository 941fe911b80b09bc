"""A run's folder: whose it is, and what keeps one job from overwriting another's work."""

import hashlib
import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from titanlite import files
from titanlite.checkpoints import catalog
from titanlite.checkpoints.catalog import Saved
from titanlite.config.schema import Job
from titanlite.config.write import HEADER
from titanlite.errors import JobError
from titanlite.models.architecture import Architecture

log = logging.getLogger(__name__)

_SLURM_JOB = ".slurm_job"
_FINGERPRINTED = {
    "data": ("the training tokens differ", ("training.dataset", "data.", "model.hf_assets_path")),
    "tokenizer": ("the tokenizer differs", ("model.hf_assets_path",)),
    "base": ("the pretrained weights differ", ("model.pretrained", "model.revision")),
}


def remembered(job: Job) -> Job:
    """Fill what was left out, and must not drift during a run, from the latest checkpoint."""
    if _restarts(job):
        return job
    job = job.updated(job={"restart": False})
    # A damaged checkpoint is reported by whatever would use it.
    saved = next(catalog.described(catalog.folder_of(job)), None)
    if saved is None:
        return job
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


def identity(job: Job, architecture: Architecture, **fingerprints: str | None) -> dict[str, Any]:
    """What makes two jobs the same, by dotted key. Logging, layout and paths are not in it."""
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
        elif (file := Path(folder, name)).is_file():  # A run that has saved no longer needs it.
            keys[key] = "content " + hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    return keys | fingerprints


def differences(job: Job, identity: dict[str, Any], saved: Saved) -> str:
    """A line for each key of `identity` that the checkpoint's run had otherwise."""
    old = saved.progress["identity"]
    old_job, new_job = _dotted(saved.progress["job"]), _dotted(job.model_dump(mode="json"))
    ignored = {"training.steps"}
    if identity.get("training.steps") != old.get("training.steps"):
        ignored |= {"lr_scheduler.warmup_steps", "lr_scheduler.total_steps"}
    lines = []
    for key, value in identity.items():
        if key in ignored or value == old.get(key, value):
            continue
        if key not in _FINGERPRINTED:
            lines.append(f"{key}: {old[key]!r} there, {value!r} here")
            continue
        what, causes = _FINGERPRINTED[key]
        lines.append(what)
        lines += [
            f"  {cause}: {old_job.get(cause)!r} there, {setting!r} here"
            for cause, setting in new_job.items()
            if cause.startswith(causes) and setting != old_job.get(cause)
        ]
    return "".join(f"  {line}\n" for line in lines)


@contextmanager
def claim(job: Job, identity: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for this run. Afterwards any checkpoint in it is this job's."""
    folder = Path(job.job.dump_folder)
    if job.checkpoint.enable:
        refuse_overwriting_inputs(job, ["adapter" if job.lora.enabled else "export"])
    if _restarts(job):
        with _locked(folder):
            _move_run_aside(job, folder)
    with _locked(folder):
        saved = catalog.find(catalog.folder_of(job))
        if saved and (lines := differences(job, identity, saved)):
            raise JobError(
                f"{saved.path} is another job's checkpoint:\n{lines}Set job.dump_folder to "
                "another folder, or job.restart to move the old run aside and start at step 0."
            )
        if not saved:
            _move_results_aside(job, folder)
        _copy_own_job_file(folder / "job.toml")
        files.clear_leftovers(catalog.folder_of(job))
        if slurm_job := os.environ.get("SLURM_JOB_ID"):
            (folder / _SLURM_JOB).write_text(slurm_job)
        yield


def refuse_overwriting_inputs(job: Job, names: list[str]) -> None:
    for target in (Path(job.job.dump_folder, name) for name in names):
        if key := _input_inside(job, target):
            raise JobError(
                f"This job would replace {target}, which it starts from ({key}). Set "
                "job.dump_folder to another folder, or copy that one elsewhere and name the copy."
            )


def check_disk(job: Job, checkpoint_bytes: int, export_bytes: int) -> None:
    """Refuse a run whose checkpoints and export would fill the disk."""
    settings, folder = job.checkpoint, catalog.folder_of(job)
    there = catalog.steps_in(folder)
    latest, steps = max(there, default=0), job.training.steps or 0
    if not settings.enable or latest >= steps:
        return
    ahead = math.ceil(steps / settings.interval) - latest // settings.interval
    kept = len(there) + ahead + settings.keep_best
    # A new checkpoint is whole before an old one goes; the export is written after that.
    limit = settings.keep_latest_k + settings.keep_best if settings.keep_latest_k else kept
    peak = max(
        min(kept, limit + 1) * checkpoint_bytes, min(kept, limit) * checkpoint_bytes + export_bytes
    )
    needed = max(peak - len(there) * checkpoint_bytes, checkpoint_bytes)
    free = shutil.disk_usage(
        next(p for p in [folder, *folder.resolve().parents] if p.exists())
    ).free
    if needed > free:
        raise JobError(
            f"This run needs {needed / 2**30:.1f} GiB more in {job.job.dump_folder}, at "
            f"{checkpoint_bytes / 2**30:.1f} GiB a checkpoint, and {free / 2**30:.1f} GiB are "
            "free. Make room, set job.dump_folder to a larger disk, or keep fewer checkpoints "
            "(checkpoint.keep_latest_k)."
        )


def _restarts(job: Job) -> bool:
    """A requeued job has the same arguments, and must not throw away what it has done."""
    stamp = Path(job.job.dump_folder, _SLURM_JOB)
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and stamp.is_file()
    requeued = requeued and stamp.read_text() == os.environ.get("SLURM_JOB_ID")
    retried = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return job.job.restart and not requeued and not retried


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    # The kernel's lock ends with its process, however that ends.
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise JobError(
            f"Another run is using {folder}. Stop it, or set job.dump_folder to another folder."
        ) from None
    except OSError as error:
        raise JobError(f"Cannot write to job.dump_folder, {folder}: {error}.") from None
    try:
        yield
    finally:
        lock.release()


def _move_run_aside(job: Job, folder: Path) -> None:
    checkpoints = catalog.folder_of(job)
    if not (catalog.steps_in(checkpoints) or (folder / "metrics.jsonl").exists()):
        return
    refusal = f"job.restart cannot move {folder} aside"
    advice = "Set job.dump_folder to a folder of the run's own."
    if Path(job.checkpoint.folder).is_absolute() or ".." in checkpoints.parts[len(folder.parts) :]:
        raise JobError(f"{refusal}: its checkpoints are elsewhere. Move {checkpoints} yourself.")
    folder = folder.resolve()
    if held := _input_inside(job, folder) or _foreign_folder(job, folder):
        raise JobError(f"{refusal}: it holds more than a run ({held}). {advice}")
    try:
        aside = folder.rename(files.unused_name(folder))
        folder.mkdir()
    except OSError as error:
        raise JobError(f"{refusal}: {error}. {advice}") from None
    log.warning("Moved the old run to %s, to start at step 0.", aside)


def _foreign_folder(job: Job, folder: Path) -> Path | None:
    """The working folder, or another that no run would write, if `folder` holds one."""
    if Path.cwd().is_relative_to(folder):
        return Path.cwd()
    ours = [job.checkpoint.folder, job.metrics.save_tb_folder, job.profiling.save_traces_folder]
    ours += [job.profiling.save_memory_snapshot_folder, "export", "adapter", "wandb"]
    starts = tuple(name.partition("/")[0] for name in ours)  # Also `export.1`, `.export.partial`.
    inside = (path for path in folder.iterdir() if path.is_dir())
    return next((path for path in inside if not path.name.lstrip(".").startswith(starts)), None)


def _move_results_aside(job: Job, folder: Path) -> None:
    """Without a checkpoint an older run cannot go on, but what it left may be all there is."""
    for name in ("metrics.jsonl", "export", "adapter"):
        if (path := folder / name).exists() and not _input_inside(job, path):
            aside = path.rename(files.unused_name(path, path.suffix))
            log.warning("%s is from a run that left no checkpoint: moved to %s.", path, aside)


def _copy_own_job_file(path: Path) -> None:
    if path.is_file() and not path.read_bytes().startswith(HEADER.encode()):
        copy = shutil.copyfile(path, files.unused_name(path, path.suffix))
        log.warning("The run writes its settings to %s, so yours was copied to %s.", path, copy)


def _input_inside(job: Job, folder: Path) -> str | None:
    """The key of something that the job reads from `folder`."""
    settings = _dotted(job.model_dump())
    keys = ["model.pretrained", "model.flavor", "model.hf_assets_path", "lora.adapter"]
    keys += ["checkpoint.initial_load_path", "training.dataset", "validation.dataset"]
    for key in keys:
        path = Path(settings[key] or "")
        if settings[key] and path.exists() and path.resolve().is_relative_to(folder.resolve()):
            return key
    return None


def _dotted(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{name}.{k}": v for name, keys in sections.items() for k, v in keys.items()}
