"""Profiler traces and GPU memory snapshots, under torchtitan's keys and in its folder layout."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from titanlite.config.schema import Profiling

log = logging.getLogger(__name__)

MEMORY_EVENTS_KEPT = 100_000


@contextmanager
def profiled(
    settings: Profiling, folder: str | Path, rank: int, first_step: int
) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. `folder` is the run's folder."""
    step = first_step

    def write(kind: str, name: str, dump: Callable[[str], None], suffix: str = "") -> None:
        path = Path(folder, kind, f"iteration_{step}{suffix}", f"rank{rank}_{name}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            dump(str(path))
            log.info("Wrote %s", path)
        except OSError as error:
            log.warning("Could not write %s, but training continues: %s", path, error)

    def write_trace(profiler: torch.profiler.profile) -> None:
        write(settings.save_traces_folder, "trace.json", profiler.export_chrome_trace)

    def write_snapshot(suffix: str = "") -> None:
        dump = torch.cuda.memory._dump_snapshot
        write(settings.save_memory_snapshot_folder, "memory_snapshot.pickle", dump, suffix)

    def after_step() -> None:
        nonlocal step
        step += 1
        if profiler:
            profiler.step()
        if snapshots and step % settings.profile_freq == 0:
            write_snapshot()

    profiler = None
    snapshots = settings.enable_memory_snapshot and torch.cuda.is_initialized()
    with ExitStack() as stack:
        if settings.enable_profiling:
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # That is intended.
            schedule = _schedule(settings, first_step)
            profiler = stack.enter_context(
                torch.profiler.profile(
                    schedule=schedule, on_trace_ready=write_trace, record_shapes=True
                )
            )
        if snapshots:
            torch.cuda.memory._record_memory_history(max_entries=MEMORY_EVENTS_KEPT)
            stack.callback(torch.cuda.memory._record_memory_history, None)
        elif settings.enable_memory_snapshot:
            log.warning("profiling.enable_memory_snapshot has no effect without a GPU")
        try:
            yield after_step
        except torch.OutOfMemoryError:
            if snapshots:
                write_snapshot("_exit")
            raise


def _schedule(
    settings: Profiling, first_step: int
) -> Callable[[int], torch.profiler.ProfilerAction]:
    """Traces end on the multiples of `profile_freq`, wherever the run was resumed."""
    warmup, active = settings.profiler_warmup, settings.profiler_active
    wait = settings.profile_freq - warmup - active
    schedule = torch.profiler.schedule(wait=wait, warmup=warmup, active=active)
    return lambda steps_taken: schedule(first_step + steps_taken)
