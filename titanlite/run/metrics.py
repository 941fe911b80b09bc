"""Turns the steps' results into records of metrics, and stops a run whose loss has diverged."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

from titanlite.backends.device import Device
from titanlite.backends.hardware import Hardware
from titanlite.errors import RunError
from titanlite.run.trainer import PendingStep, Score
from titanlite.watch.metrics_file import Record
from titanlite.watch.monitor import Monitor

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 5


@dataclass
class Progress:
    """How far a run has come. A checkpoint stores it."""

    step: int = 0
    tokens: int = 0
    elapsed: float = 0.0
    position: dict[str, Any] = field(default_factory=dict)
    computed_tokens: int = 0
    """`tokens`, less those that a shared prefix has saved."""
    validations_without_gain: int = 0
    """How many validations have followed the best one."""


class Metrics:
    """Reading a step's result waits for the device, so one step can be kept pending."""

    def __init__(
        self,
        log_freq: int,
        steps: int,
        progress: Progress,
        device: Device,
        hardware: Hardware,
        monitor: Monitor | None,
    ) -> None:
        """Only rank 0 has a `monitor`. Every rank updates `progress`."""
        self.log_freq, self.steps, self.progress = log_freq, steps, progress
        self.device, self.hardware, self.monitor = device, hardware, monitor
        self.pending: tuple[int, float, PendingStep] | None = None
        self.origin = time.perf_counter() - progress.elapsed
        self.skips = 0
        self._restart_speed(time.perf_counter())

    def add_pending(self, step: int, lr: float, result: PendingStep) -> None:
        self.pending = step, lr, result

    def log_pending(self) -> None:
        """Wait for the pending step, if there is one, and log it if it is due."""
        if self.pending is None:
            return
        record = self.read_pending()
        if record["step"] % self.log_freq == 0 or record["step"] in (1, self.steps):
            self._write(record)
            self._restart_speed(self.origin + self.progress.elapsed)

    def log_with_validation(self, record: Record, score: Score) -> None:
        scores = {"loss": score.loss, "accuracy": score.accuracy, **score.metrics}
        self._write(record | {f"validation_{k}": v for k, v in scores.items() if v is not None})
        self._restart_speed(time.perf_counter())  # Validation does not count against the speed.

    def read_pending(self) -> Record:
        """Wait for the pending step, and return its record without logging it."""
        assert self.pending
        (step, lr, pending), self.pending = self.pending, None
        totals, finished = pending()
        self.progress.tokens += round(totals.tokens)
        self.progress.computed_tokens += round(totals.computed_tokens)
        self.progress.elapsed = finished - self.origin
        self.tokens += totals.tokens
        self.flops += totals.flops
        seconds, hardware = finished - self.since, self.hardware
        speed, work = self.tokens / seconds, self.flops / seconds / hardware.count
        record = {
            "step": step,
            "loss": totals.loss / totals.items if totals.items else None,
            **totals.metrics,
            "grad_norm": totals.grad_norm,
            "lr": lr,
            "tokens": self.progress.tokens,
            "computed_tokens": self.progress.computed_tokens,
            "tokens_per_second": speed,
            "tokens_per_second_per_device": speed / hardware.count,
            "mfu": 100 * work / hardware.peak_flops if hardware.peak_flops else None,
            "memory_gib": self.device.peak_memory_gib(),
            "elapsed": self.progress.elapsed,
        }
        self._count_skips(record, skipped=not math.isfinite(totals.loss + totals.grad_norm))
        return record

    def _write(self, record: Record) -> None:
        if self.monitor:
            self.monitor.log(record)

    def _restart_speed(self, now: float) -> None:
        """A record's speed is measured from the record before it."""
        self.since, self.tokens, self.flops = now, 0.0, 0.0

    def _count_skips(self, record: Record, skipped: bool) -> None:
        self.skips = self.skips + 1 if skipped else 0
        if skipped:
            log.warning("Step %d was skipped: its loss or gradient is not finite.", record["step"])
        if self.skips >= min(MOST_SKIPS_IN_A_ROW, self.steps):
            self._write(record)
            raise RunError(
                f"The loss or gradient was not finite for {self.skips} steps in a row, up to step "
                f"{record['step']}. None of them changed the weights. Lower optimizer.lr, lengthen "
                "lr_scheduler.warmup_steps, or check the data and the initial weights."
            )
