"""Stopping and going on, through the real loop, against an unbroken run."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from tests.run.checkpoints.test_store import everything_in, files_limited_to, flip
from tests.run.export.tiny import EVERY_TARGET, SHAPE, command, run, write_job
from titanlite.data.corpus import Corpus
from titanlite.errors import JobError, RunError
from titanlite.run.checkpoints.catalog import find, steps_in
from titanlite.run.trainer import Trainer

MODEL = {"name": "llama3", "flavor": "debugmodel", "config": SHAPE}
LORA = {"rank": 4, "targets": EVERY_TARGET}


def metrics(folder, key="loss"):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def state(folder):
    return everything_in(find(Path(folder, "checkpoint")))


def stop_after(monkeypatch, last):
    real = Trainer.train_step

    def train_step(self, batch, step, lr):
        if step == last:
            signal.raise_signal(signal.SIGUSR1)
        return real(self, batch, step, lr)

    monkeypatch.setattr(Trainer, "train_step", train_step)


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"lora": LORA | {"dropout": 0.2}},
        {"optimizer": {"name": "Muon"}},
        {"data": {"streaming": True}},
    ],
)
def test_a_run_resumed_in_a_later_epoch_equals_an_unbroken_one(monkeypatch, sections):
    write_job(model=MODEL, training={"steps": 9, "global_batch_size": 3}, **sections)
    run("--job.dump_folder=unbroken")
    stop_after(monkeypatch, 5)
    assert run() == 75
    assert list(steps_in(Path("run/checkpoint"))) == [5]
    torch.manual_seed(1)
    assert run() == 0
    for key in ("loss", "grad_norm", "lr", "tokens"):
        assert metrics("run", key) == metrics("unbroken", key)
    torch.testing.assert_close(state("run"), state("unbroken"), atol=0, rtol=0)


@pytest.mark.parametrize("outage", ["fails", "lasts until a signal"])
def test_a_stream_that_breaks_off_loses_no_step(monkeypatch, outage):
    write_job(model=MODEL, training={"steps": 6}, data={"streaming": True})
    run("--job.dump_folder=unbroken")
    real, back = Corpus.steps, threading.Event()

    def steps(*args, **kwargs):
        yield from itertools.islice(real(*args, **kwargs), 3)
        if outage != "fails":
            back.wait()
        raise RunError("The Hub is out of reach.")

    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "steps", steps)
        patch.setattr("titanlite.data.prefetch.PATIENCE_SECONDS", 0.1)
        if outage == "fails":
            with pytest.raises(RunError, match="out of reach"):
                run()
        else:
            stop_after(patch, 3)
            assert run() == 75
    back.set()
    assert list(steps_in(Path("run/checkpoint"))) == [3]
    assert run() == 0
    assert metrics("run") == metrics("unbroken")


def test_a_finished_run_says_so_and_more_steps_extend_it(capsys):
    write_job(model=MODEL, lr_scheduler={"decay_ratio": 0.0, "warmup_steps": 0})
    run("--job.dump_folder=unbroken", "--training.steps=6")
    run()
    assert command("train") == 0
    assert "has finished" in capsys.readouterr().err
    assert run("--training.steps=6") == 0
    torch.testing.assert_close(state("run"), state("unbroken"), atol=0, rtol=0)


def test_more_steps_keep_the_batch_size_and_recompute_the_schedule(capsys):
    write_job(model=MODEL)
    run()
    assert command("train", "--unset", "training.global_batch_size", "--training.steps=70") == 0
    rates = metrics("run", "lr")
    assert f"rate goes from {rates[3]:.3g} to {rates[4]:.3g}" in capsys.readouterr().err
    job = find(Path("run/checkpoint")).progress["job"]
    assert (job["training"]["global_batch_size"], job["lr_scheduler"]["warmup_steps"]) == (4, 2)


def test_with_checkpoints_off_no_weights_are_written_and_the_summary_says_so(capsys):
    write_job(model=MODEL, checkpoint={"enable": False})
    assert command("train") == 0
    assert "no weights are written" in capsys.readouterr().err
    assert not [path for path in Path("run").iterdir() if path.is_dir()]


@pytest.mark.parametrize("change", ["rows", "--data.streaming", "--data.response={{ q }}"])
def test_a_run_does_not_go_on_with_other_data(change):
    write_job(model=MODEL)
    run()
    if change == "rows":
        Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("It", "it"))
    with pytest.raises(JobError, match="the training tokens differ"):
        run("--training.steps=4", *[change] * change.startswith("--"))


def test_the_saved_job_file_runs_again_without_restarting():
    write_job(model=MODEL)
    run()
    run("--job.restart")
    Path("job.toml").write_text(Path("run/job.toml").read_text())
    assert run() == 0
    assert sorted(path.name for path in Path().glob("run*")) == ["run", "run.1"]


def test_weights_alone_do_not_extend_a_run():
    write_job(model=MODEL, checkpoint={"last_save_model_only": True})
    run()
    assert all(key.startswith("model.") for key in state("run"))
    with pytest.raises(JobError, match="initial_load_path"):
        run("--training.steps=5")


START = ["--checkpoint.initial_load_path=run/checkpoint/step-3", "--job.dump_folder=next"]


@pytest.mark.parametrize(
    ("sections", "changes", "message"),
    [
        ({}, ["--model.config.num_hidden_layers=1"], "num_hidden_layers: 2 there, 1 here"),
        ({}, ["--model.config.num_hidden_layers=3"], "num_hidden_layers: 2 there, 3 here"),
        ({}, ["--model.config.tie_word_embeddings=true"], "tie_word_embeddings"),
        ({}, ["--checkpoint.initial_load_path=run"], "holds no checkpoint"),
        ({}, ["--lora.rank=4"], "lora.rank: None there, 4 here"),
        ({"lora": LORA}, ["--unset=lora"], "lora.rank: 4 there, None here"),
        ({"lora": LORA}, ["--lora.targets=q_proj"], "lora.targets"),
        ({"lora": LORA}, ["--lora.alpha=1"], "lora.alpha"),
        ({"lora": LORA}, ["--debug.seed=1"], "debug.seed"),
    ],
)
def test_another_models_checkpoint_does_not_start_a_run(sections, changes, message):
    write_job(model=MODEL, **sections)
    run()
    with pytest.raises(JobError, match=f"(?s)initial_load_path.*{message}"):
        run(*START, *changes)


@pytest.mark.parametrize("sections", [{}, {"lora": LORA}])
def test_a_checkpoint_starts_a_run_with_a_longer_context(sections):
    write_job(model=MODEL, checkpoint={"last_save_model_only": True}, **sections)
    run()
    run(*START, "--model.config.rope_theta=1e6", "--training.seq_len=128", "--optimizer.lr=0")
    torch.testing.assert_close(state("next"), state("run"), atol=0, rtol=0)


def test_the_best_step_is_saved_between_intervals_and_outlives_rotation():
    write_job(
        model=MODEL,
        training={"steps": 12},
        optimizer={"lr": 0.05},
        validation={"dataset": "other.jsonl", "freq": 1},
        checkpoint={"keep_best": True, "keep_latest_k": 1},
    )
    Path("other.jsonl").write_text(json.dumps({"q": "?", "a": "Quite unlike this"}))
    run()
    losses = metrics("run", "validation_loss")
    best = min(range(1, 13), key=losses.get)
    assert list(steps_in(Path("run/checkpoint"))) == [best, 12]
    assert find(Path("run/checkpoint"), "best").step == best


def test_a_full_disk_stops_the_run_which_then_goes_on(monkeypatch):
    write_job(model=MODEL, training={"steps": 6}, checkpoint={"interval": 2, "keep_latest_k": 1})
    run("--job.dump_folder=unbroken")
    stop_after(monkeypatch, 2)
    run()
    with files_limited_to(100_000), pytest.raises(RunError, match="step-4"):
        run()
    assert list(steps_in(Path("run/checkpoint"))) == [2]
    assert run() == 0
    assert metrics("run") == metrics("unbroken")


def test_a_corrupted_checkpoint_stops_the_job_and_the_one_before_it_goes_on(capsys):
    write_job(model=MODEL, checkpoint={"interval": 2})
    run()
    before = metrics("run")
    flip(Path("run/checkpoint/step-3/__0_0.distcp"))
    assert command("train", "--training.steps=4") == 2
    assert "to use step-2" in capsys.readouterr().err
    Path("run/checkpoint/step-3").rename("damaged")
    assert run() == 0
    assert metrics("run") == before


# Loaded by every rank. One of them is killed as it opens its file of step 4.
KILL_IN_A_SAVE = """
import os, signal, sys
def hook(event, args):
    if event == "open" and str(args[0]).endswith(".step-4.partial/__1_0.distcp"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
"""


def on_ranks(count, *overrides, **environment):
    words = [sys.executable, "-m", "titanlite", "train", "job.toml", *overrides]
    environment = {**os.environ, "NGPU": str(count), "OMP_NUM_THREADS": "1", **environment}
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("sections", [{}, {"lora": LORA}])
def test_a_run_killed_in_a_save_goes_on_under_another_layout(sections):
    # With a smaller eps, AdamW's first updates magnify each layout's rounding.
    sections_and_eps = sections | {"optimizer": {"eps": 1e-6}}
    write_job(model=MODEL, training={"steps": 6}, checkpoint={"interval": 2}, **sections_and_eps)
    run("--job.dump_folder=unbroken")
    Path("hooks").mkdir()
    Path("hooks/sitecustomize.py").write_text(KILL_IN_A_SAVE)
    layouts = [
        "--parallelism.data_parallel_shard_degree=2",
        "--parallelism.tensor_parallel_degree=2",
    ]
    first, second = reversed(layouts) if sections else layouts
    killed = on_ranks(2, first, PYTHONPATH=str(Path("hooks").resolve()))
    assert killed.returncode != 0, killed.stderr
    assert list(steps_in(Path("run/checkpoint"))) == [2], killed.stderr

    resumed = on_ranks(2, second)
    assert resumed.returncode == 0, resumed.stderr
    assert metrics("run") == pytest.approx(metrics("unbroken"), abs=1e-4)
    assert sorted(os.listdir("run/checkpoint")) == ["step-4", "step-6"]  # noqa: PTH208

    Path("run/checkpoint/step-6").rename("last")
    assert run() == 0
    assert metrics("run") == pytest.approx(metrics("unbroken"), abs=1e-4)
    torch.testing.assert_close(state("run"), state("unbroken"), atol=1e-4, rtol=0)


def test_losses_on_different_validation_sets_are_not_compared():
    write_job(
        model=MODEL,
        optimizer={"lr": 0.01},
        validation={"dataset": "other.jsonl", "freq": 1},
        checkpoint={"keep_best": True, "keep_latest_k": 1},
    )
    shutil.copy("rows.jsonl", "other.jsonl")
    run()
    first = find(Path("run/checkpoint"), "best")
    Path("other.jsonl").write_text(json.dumps({"q": "?", "a": "ZQXJ#@%&ZQXJ#@%&"}))
    run("--training.steps=6")
    losses = metrics("run", "validation_loss")
    best = min(range(4, 7), key=losses.get)
    assert losses[best] > first.validation_loss
    assert find(Path("run/checkpoint"), "best").step == best
    assert first.path.exists()


def test_a_failed_write_leaves_the_runs_job_file_as_it_was():
    write_job(model=MODEL)
    run()
    before = Path("run/job.toml").read_text()
    with files_limited_to(500), pytest.raises(RunError, match=r"job\.toml"):
        run("--training.steps=4")
    assert Path("run/job.toml").read_text() == before


def test_weights_that_are_gone_are_not_replaced_by_others(capsys):
    write_job(model=MODEL, validation={"dataset": "rows.jsonl"})
    run()
    with Path("run/metrics.jsonl").open("a") as lines:
        lines.write('{"step": 2, "validation_loss": 0.0}\n')
    assert command("eval", "--step=best") == 2
    assert "step 2, which was not kept" in capsys.readouterr().err
    shutil.rmtree("run/checkpoint")
    assert command("eval") == 2
    assert "has trained, but run/checkpoint holds no checkpoint" in capsys.readouterr().err
