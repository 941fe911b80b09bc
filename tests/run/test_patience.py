"""`validation.patience` stops a run that no longer improves, and exports its best step."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.tiny import curves, trained, write_examples


def test_a_run_stops_and_exports_its_best_step_also_after_a_resume(folder):
    write_examples(folder / "held.jsonl", seed=1)  # Random tokens: training soon overfits.
    job = {
        "training": {"steps": 40},
        "lr_scheduler": {"warmup_steps": 0, "min_lr_factor": 1.0},
        "validation": {"dataset": str(folder / "held.jsonl"), "freq": 2, "patience": 3},
        "checkpoint": {"interval": 1, "keep_latest_k": 0},
    }
    lines = trained(folder, **job)
    best = min((line for line in lines[1:] if "validation_loss" in line), key=loss)["step"]
    assert lines[-1]["step"] == best + 6 < 40
    assert trained(folder, **job) == lines  # It has finished.

    for step in range(best + 4, best + 7):  # As if it had been killed with one validation counted.
        shutil.rmtree(folder / "run" / "checkpoint" / f"step-{step}")
    shutil.rmtree(folder / "run" / "export")
    assert curves(trained(folder, **job)) == pytest.approx(curves(lines))

    trained(folder, "short", training={"steps": best}, lr_scheduler=job["lr_scheduler"])
    ours, theirs = (
        load_file(folder / n / "export" / "model.safetensors") for n in ("run", "short")
    )
    torch.testing.assert_close(ours, theirs)


def loss(line):
    return line["validation_loss"]
