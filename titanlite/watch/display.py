"""Training progress: a bar on a terminal, or one line for each step in a log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from titanlite.watch.console import Bar, draws_bars, time_left
from titanlite.watch.metrics_file import Record, Write

log = logging.getLogger(__name__)

TRAINING = {
    "loss": "loss {:.4f}",
    "rewards/accuracies": "reward accuracy {:.0%}",
    "grad_norm": "grad norm {:.3g}",
    "lr": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1f}%",
    "memory_gib": "{:.1f} GiB",
}
VALIDATION = {
    "validation_loss": "validation loss {:.4f}",
    "validation_accuracy": "accuracy {:.1%}",
    "validation_rewards/accuracies": "reward accuracy {:.1%}",
}


@contextmanager
def display(first_step: int, total_steps: int) -> Iterator[Write]:
    bar = Bar("training", total_steps) if draws_bars() else None
    first: Record = {}

    def write(record: Record) -> None:
        step = record["step"]
        where = f"step {step:>{len(str(total_steps))}}/{total_steps}"
        if figures := _figures(record, TRAINING):
            # The pace is counted from the end of the first step, which includes compiling.
            if not first:
                first.update(record)
            elif step < total_steps:
                pace = (record["elapsed"] - first["elapsed"]) / (step - first["step"])
                figures.append(time_left(pace * (total_steps - step)))
            if bar:
                bar.show(step, [where, *figures])
            else:
                log.info("  ".join([time.strftime("%T"), where, *figures]))
        if figures := _figures(record, VALIDATION):
            log.info("  ".join([time.strftime("%T"), where, *figures]))

    if bar:
        bar.show(first_step, [f"step {first_step}/{total_steps}"])
    with bar or nullcontext():
        yield write


def _figures(record: Record, formats: dict[str, str]) -> list[str]:
    return [
        text.format(record[key]) for key, text in formats.items() if record.get(key) is not None
    ]
