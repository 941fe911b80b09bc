import logging
import os
import subprocess
import sys
import weakref

import pytest
import tomli_w
import torch

from tests.conftest import ROOT
from tests.tiny import curves, metrics, tiny_document, trained
from titanlite.errors import RunError
from titanlite.run.trainer import Trainer

VALIDATED = {"validation": {"holdout": 0.2}}


@pytest.fixture
def run_out(monkeypatch):
    """Make the end of a step fail, after the weights have changed, when a condition holds."""
    trainers = []

    def run_out(condition):
        train_step = Trainer.train_step

        def failing_step(trainer, batch, step, lr):
            assert all(weight() is None for job, weight in trainers if job is not trainer.job)
            trainers.append((trainer.job, weakref.ref(trainer.model.model.norm.weight)))
            result = train_step(trainer, batch, step, lr)
            if condition(trainer.job, step):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return result

        monkeypatch.setattr(Trainer, "train_step", failing_step)
        return trainers

    return run_out


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_smaller_plan_takes_over_and_gives_the_same_run(folder, run_out, caplog, precision):
    training = {"mixed_precision_param": precision}
    tried = run_out(lambda job, step: job.training.local_batch_size > 1)
    with caplog.at_level(logging.WARNING):
        lines = trained(folder, training=training, **VALIDATED)
    sizes = [job.training.local_batch_size for job, _ in tried]
    assert sizes[0] == 4 and sizes[-3:] == [1, 1, 1]
    assert "ran out of memory" in caplog.text
    assert "# local_batch_size = 1\n" in (folder / "run" / "job.toml").read_text()

    tried.clear()
    chosen = trained(folder, "chosen", training=training | {"local_batch_size": 1}, **VALIDATED)
    assert [line["step"] for line in lines] == [line["step"] for line in chosen]
    assert curves(lines) == pytest.approx(curves(chosen), rel=1e-5)


def test_a_resumed_run_falls_back_to_its_checkpoint(folder, run_out):
    schedule = {"lr_scheduler": {"total_steps": 3, "warmup_steps": 0}}
    unbroken = trained(folder, "unbroken", **schedule)
    trained(folder, training={"steps": 1}, **schedule)
    run_out(lambda job, step: job.training.local_batch_size == 4)
    assert curves(trained(folder, **schedule)) == pytest.approx(curves(unbroken), rel=1e-5)


def test_the_users_own_choices_are_not_changed(folder, run_out):
    tried = run_out(lambda job, step: True)
    with pytest.raises(RunError, match=r"ran out of memory. The estimate is"):
        trained(folder, training={"local_batch_size": 4}, activation_checkpoint={"mode": "none"})
    assert len(tried) == 1


def test_running_out_after_an_update_stops_the_run(folder, run_out):
    tried = run_out(lambda job, step: step == 2)
    with pytest.raises(RunError, match=r"--job\.memory_gib"):
        trained(folder)
    assert len(tried) == 2


ONE_RANK_RUNS_OUT = """
import os
if os.environ.get("RANK") == "1":
    from titanlite.run.trainer import Trainer
    train_step = Trainer.train_step
    def failing_step(trainer, *args):
        if os.environ["TITANLITE_RESTARTS"] == "0":
            raise MemoryError
        return train_step(trainer, *args)
    Trainer.train_step = failing_step
"""


def test_every_rank_starts_again_when_one_runs_out(folder):
    document = tiny_document(folder, **VALIDATED)
    document["job"]["restart"] = True
    (folder / "job.toml").write_text(tomli_w.dumps(document))
    (folder / "sitecustomize.py").write_text(ONE_RANK_RUNS_OUT)
    done = subprocess.run(
        [sys.executable, "-m", "titanlite", "train", folder / "job.toml"],
        env=os.environ | {"NGPU": "2", "PYTHONPATH": f"{folder}:{ROOT}"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("ran out of memory") == 1
    assert [path.parent.name for path in folder.glob("*/metrics*")] == ["run"]
    alone = trained(folder, "alone", **VALIDATED)
    assert curves(metrics(folder / "run")) == pytest.approx(curves(alone), rel=1e-4)
