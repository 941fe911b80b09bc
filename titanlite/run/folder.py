"""A run's folder: where its files are, and what keeps one job from overwriting another's work."""

import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from titanlite import files
from titanlite.config.checks import input_paths
from titanlite.config.schema import Job
from titanlite.config.write import HEADER, JOB_FILE
from titanlite.errors import JobError, RunError
from titanlite.launch.ranks import RESTARTS
from titanlite.run.checkpoints import catalog
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.checkpoints.identity import (
    CompareData,
    differences,
    matching_paths,
    with_pinned_values,
)
from titanlite.watch.metrics_file import NAME as METRICS_FILE
from titanlite.watch.metrics_file import Record, read_metrics

log = logging.getLogger(__name__)

_SLURM_JOB = ".slurm_job"  # Holds the id of the Slurm job that last claimed the folder.


@dataclass(frozen=True)
class RunFolder:
    """The folder `job.dump_folder`. Making one touches no file."""

    job: Job

    @property
    def path(self) -> Path:
        return Path(self.job.job.dump_folder)

    @property
    def checkpoints(self) -> Path:
        return self.path / self.job.checkpoint.folder

    @property
    def job_file(self) -> Path:
        return self.path / JOB_FILE

    @property
    def metrics(self) -> Path:
        return self.path / METRICS_FILE

    @property
    def export(self) -> Path:
        return self.path / "export"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def result(self) -> Path:
        """What a finished run writes: the adapter under LoRA, else the whole model."""
        return self.adapter if self.job.lora.enabled else self.export

    @property
    def keeps_checkpoints_elsewhere(self) -> bool:
        return not self.checkpoints.resolve().is_relative_to(self.path.resolve())

    def has_checkpoints(self) -> bool:
        return bool(catalog.steps_in(self.checkpoints))

    def logged_steps(self) -> Iterator[Record]:
        return read_metrics(self.metrics) if self.metrics.is_file() else iter(())

    def pinned_job(self) -> Job:
        """The job, with the values that its latest checkpoint has pinned filled in."""
        if self._restarts():
            return self.job
        job = self.job.updated(job={"restart": False})
        # A damaged checkpoint is skipped here, and reported by whatever would load it.
        saved = next(catalog.described(self.checkpoints), None)
        return with_pinned_values(job, saved) if saved else job

    @contextmanager
    def claim(
        self,
        identity: dict[str, Any],
        compare_data: CompareData | None = None,
    ) -> Iterator[None]:
        """Lock the folder for this run. Inside the block, any checkpoint in it is this job's."""
        if self.job.checkpoint.enable:
            self.refuse_overwriting_inputs(self.result)
        if self._restarts():
            with _locked(self.path, "job.dump_folder"):
                self._move_run_aside()
        with ExitStack() as locks:
            locks.enter_context(_locked(self.path, "job.dump_folder"))
            if self.keeps_checkpoints_elsewhere:
                locks.enter_context(_locked(self.checkpoints, "checkpoint.folder"))
            saved = catalog.find(self.checkpoints)
            self.refuse_another_runs_checkpoints(saved)
            if saved and (lines := differences(self.job, identity, saved, compare_data)):
                raise JobError(
                    f"{saved.path} was trained with other settings or data:\n{lines}Set "
                    "job.dump_folder to another folder, or set job.restart to move the old run "
                    "aside and start at step 0."
                )
            if not saved:
                self._move_results_aside()
            files.clear_leftovers(self.checkpoints)
            if slurm_job := os.environ.get("SLURM_JOB_ID"):
                files.write_text(self.path / _SLURM_JOB, slurm_job)
            self._keep_users_job_file()
            yield

    def refuse_another_runs_checkpoints(self, saved: Saved | None) -> None:
        """Two runs that shared `checkpoint.folder` would export and delete each other's weights."""
        if not self.keeps_checkpoints_elsewhere:
            return
        owners = [self.checkpoints.resolve().parent]
        if saved:  # Older checkpoints record only the folder's name as the job spelled it.
            recorded = saved.progress.get("run_folder")
            owners.append(Path(recorded or saved.progress["job"]["job"]["dump_folder"]))
        # If the owner's folder is gone, the run has been moved here.
        for owner in owners:
            if (owner / METRICS_FILE).exists() and owner.resolve() != self.path.resolve():
                raise JobError(
                    f"The checkpoints in {self.checkpoints} belong to the run in {owner}. Give "
                    "each run its own checkpoint.folder. To start from that run's weights, name "
                    "one of its step-N folders in checkpoint.initial_load_path."
                )

    def refuse_overwriting_inputs(self, *outputs: Path) -> None:
        for output in outputs:
            if key := self._input_inside(output):
                raise JobError(
                    f"This job would replace {output}, which it starts from ({key}). Set "
                    "job.dump_folder to another folder, or copy that one elsewhere and name the "
                    "copy."
                )

    def write_job_file(self, text: str) -> None:
        try:
            files.write_text(self.job_file, text)
        except OSError as error:
            raise RunError(
                f"Could not write {self.job_file}: {error.strerror}. Nothing was changed. Fix "
                "that, and run the same command again."
            ) from None

    def check_disk(self, steps: int, checkpoint_bytes: int, export_bytes: int) -> None:
        """Refuse a run whose checkpoints and export would fill the disk."""
        settings, folder = self.job.checkpoint, self.checkpoints
        existing = catalog.steps_in(folder)
        latest = max(existing, default=0)
        if not settings.enable or latest >= steps:
            return
        to_save = math.ceil(steps / settings.interval) - latest // settings.interval
        total = len(existing) + to_save + settings.keep_best
        limit = settings.keep_latest_k + settings.keep_best if settings.keep_latest_k else total
        # An old checkpoint is deleted only once the new one is complete, so a save needs room for
        # one more than the limit. The export is written after that deletion.
        while_saving = min(total, limit + 1) * checkpoint_bytes
        while_exporting = min(total, limit) * checkpoint_bytes + export_bytes
        used = len(existing) * checkpoint_bytes
        needed = max(while_saving - used, while_exporting - used, checkpoint_bytes)
        nearest = next(path for path in [folder, *folder.resolve().parents] if path.exists())
        free = shutil.disk_usage(nearest).free
        if needed > free:
            raise JobError(
                f"This run needs {needed / 2**30:.1f} GiB more in {folder}, at "
                f"{checkpoint_bytes / 2**30:.1f} GiB a checkpoint, and {free / 2**30:.1f} GiB are "
                "free. Make room, set job.dump_folder to a larger disk, or keep fewer checkpoints "
                "(checkpoint.keep_latest_k)."
            )

    def _restarts(self) -> bool:
        """Whether `job.restart` applies.

        A job that is requeued or retried has the same arguments as its first attempt, and must not
        move that attempt's progress aside.
        """
        stamp = self.path / _SLURM_JOB
        requeued = _is_counted("SLURM_RESTART_COUNT") and stamp.is_file()
        requeued = requeued and stamp.read_text() == os.environ.get("SLURM_JOB_ID")
        retried = _is_counted("TORCHELASTIC_RESTART_COUNT") or _is_counted(RESTARTS)
        return self.job.job.restart and not requeued and not retried

    def _move_run_aside(self) -> None:
        if not (self.has_checkpoints() or self.metrics.exists()):
            return
        refusal = f"job.restart cannot move {self.path} aside"
        advice = "Set job.dump_folder to a folder that holds only the run."
        if self.keeps_checkpoints_elsewhere and self.has_checkpoints():
            raise JobError(
                f"{refusal}: its checkpoints are elsewhere. Move {self.checkpoints} yourself."
            )
        if held := self._input_inside(self.path) or self._foreign_folder():
            raise JobError(f"{refusal}: it holds more than a run ({held}). {advice}")
        folder = self.path.resolve()
        try:
            aside = folder.rename(files.unused_name(folder))
            folder.mkdir()
        except OSError as error:
            raise JobError(f"{refusal}: {error}. {advice}") from None
        log.warning("Moved the old run to %s, to start at step 0.", aside)

    def _foreign_folder(self) -> Path | None:
        """The working folder, or any other folder that no run writes, if this one holds it."""
        job, folder = self.job, self.path.resolve()
        if Path.cwd().is_relative_to(folder):
            return Path.cwd()
        ours = [self.export.name, self.adapter.name, "wandb", job.metrics.save_tb_folder]
        ours += [job.profiling.save_traces_folder, job.profiling.save_memory_snapshot_folder]
        if not self.keeps_checkpoints_elsewhere:
            ours.append(self.checkpoints.resolve().relative_to(folder).as_posix())
        starts = tuple(name.partition("/")[0] for name in ours)  # export.1 and .export.partial too.
        inside = (path for path in folder.iterdir() if path.is_dir())
        return next((path for path in inside if not path.name.lstrip(".").startswith(starts)), None)

    def _move_results_aside(self) -> None:
        """An older run without a checkpoint cannot be resumed, but its results are kept."""
        if _is_counted(RESTARTS):  # The metrics are those of this same command's failed attempt.
            self.metrics.unlink(missing_ok=True)
        for path in (self.metrics, self.export, self.adapter):
            if path.exists() and not self._input_inside(path):
                aside = path.rename(files.unused_name(path, path.suffix))
                log.warning("%s is from a run that left no checkpoint: moved to %s.", path, aside)

    def _keep_users_job_file(self) -> None:
        path = self.job_file
        if path.is_file() and not path.read_bytes().startswith(HEADER.encode()):
            copy = shutil.copyfile(path, files.unused_name(path, path.suffix))
            log.warning("The run writes its settings to %s, so yours was copied to %s.", path, copy)

    def _input_inside(self, folder: Path) -> str | None:
        """The key of a file or folder that the job reads from inside `folder`, if there is one."""
        inside = folder.resolve()
        for key, name in input_paths(self.job):
            for path in matching_paths(name):
                # A link inside the folder counts, as does a link from outside that points into it.
                places = (path.resolve(), path.absolute().parent.resolve() / path.name)
                if any(Path(os.path.normpath(place)).is_relative_to(inside) for place in places):
                    return key
        return None


def _is_counted(variable: str) -> bool:
    return os.environ.get(variable, "0") != "0"


@contextmanager
def _locked(folder: Path, key: str) -> Iterator[None]:
    # The kernel releases the lock when its process ends, even after kill -9.
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise JobError(
            f"Another run is using {folder}. Stop it, or set {key} to another folder."
        ) from None
    except OSError as error:
        raise JobError(f"Cannot write to {key}, {folder}: {error}.") from None
    try:
        yield
    finally:
        lock.release()
