"""Sends each step's metrics to the terminal, the file and the dashboards, which may all fail.

A logger that fails never stops training.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from titanlite.config.schema import Job
from titanlite.watch import dashboards
from titanlite.watch.display import display
from titanlite.watch.metrics_file import NAME, Record, Write, metrics_file

log = logging.getLogger(__name__)


class Monitor:
    """A context manager for rank 0. `first_step` is the step resumed from, 0 for a new run."""

    def __init__(self, job: Job, first_step: int, total_steps: int) -> None:
        folder = Path(job.job.dump_folder)
        self._loggers: dict[str, AbstractContextManager[Write]] = {
            NAME: metrics_file(folder, first_step)
        }
        if job.metrics.enable_tensorboard:
            events = folder / job.metrics.save_tb_folder
            self._loggers["TensorBoard"] = dashboards.tensorboard(events, first_step)
        if job.metrics.enable_wandb:
            self._loggers["Weights & Biases"] = dashboards.weights_and_biases(job, first_step)
        self._loggers["The display"] = display(first_step, total_steps)
        self._writers: dict[str, Write] = {}
        self._reported: set[str] = set()

    def __enter__(self) -> "Monitor":
        for name, logger in self._loggers.items():
            with self._catching_errors(name):
                self._writers[name] = logger.__enter__()
        return self

    def log(self, record: Record) -> None:
        """Log one step's record, which is one line of metrics.jsonl."""
        for name, write in self._writers.items():
            with self._catching_errors(name):
                write(record)

    def __exit__(self, *error: Any) -> None:
        for name in reversed(self._writers):
            with self._catching_errors(name):
                self._loggers[name].__exit__(*error)

    @contextmanager
    def _catching_errors(self, name: str) -> Iterator[None]:
        """Report a logger's first error only. It is retried at each step, since errors may pass."""
        try:
            yield
        except Exception as error:
            if name not in self._reported:
                self._reported.add(name)
                log.warning("%s failed, but training continues: %s", name, error)
