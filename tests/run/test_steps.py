"""What must not change a step's result, and what must not reach the weights."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file

from tests.tiny import curves, metrics, tiny_job, trained, write_examples
from titanlite.errors import JobError, RunError
from titanlite.models.decoder import Decoder
from titanlite.train import train

DROPOUT = {"rank": 4, "dropout": 0.3}


def weights(folder):
    return load_file(folder / "export" / "model.safetensors")


@pytest.mark.parametrize("rows", [1, 3])
def test_the_split_into_micro_batches_changes_nothing(folder, rows):
    whole = trained(folder, "whole", training={"local_batch_size": 4})
    split = trained(folder, "split", training={"local_batch_size": rows})
    assert curves(split) == pytest.approx(curves(whole), rel=1e-5)


def test_a_micro_batch_of_padding_is_harmless(folder):
    write_examples(folder / "data.jsonl", count=2, longest=20)  # One row of the four.
    one = trained(folder, "one", training={"global_batch_size": 1})
    padded = trained(folder, "padded", training={"local_batch_size": 1})
    assert curves(padded) == pytest.approx(curves(one), rel=1e-5)


@pytest.mark.parametrize(
    "recomputation",
    [
        {"mode": "full"},
        {"mode": "selective", "selective_ac_option": "op"},
        {"mode": "selective", "selective_ac_option": "2"},
        {"mode": "memory_budget", "memory_budget": 0.5},
    ],
    ids=str,
)
def test_recomputation_gives_the_same_gradients_with_dropout(folder, recomputation):
    plain = trained(folder, "plain", lora=DROPOUT, activation_checkpoint={"mode": "none"})
    again = trained(folder, "again", lora=DROPOUT, activation_checkpoint=recomputation)
    assert curves(again) == pytest.approx(curves(plain), rel=1e-6)


def test_dropout_acts_in_training_only(folder):
    validation = {"dataset": str(folder / "data.jsonl")}
    noisy = trained(folder, "noisy", lora=DROPOUT, validation=validation)
    plain = trained(folder, "plain", lora={"rank": 4}, validation=validation)
    assert noisy[2]["loss"] != pytest.approx(plain[2]["loss"], rel=1e-5)
    scored = trained(
        folder,
        "scored",
        lora={"adapter": str(folder / "noisy" / "adapter"), "dropout": 0.0},
        validation=validation,
    )
    assert scored[0]["validation_loss"] == pytest.approx(noisy[-1]["validation_loss"], rel=1e-6)


def test_the_compiled_path_matches_the_eager_one_and_compiles_once(folder):
    from torch._dynamo.utils import counters

    shared = {"lora": {"rank": 4}, "training": {"local_batch_size": 3, "steps": 6}}
    eager = trained(folder, "eager", **shared)
    torch._dynamo.reset()
    counters.clear()
    selective = {"mode": "selective", "selective_ac_option": "op"}
    fast = trained(
        folder, "fast", compile={"enable": True}, activation_checkpoint=selective, **shared
    )
    assert curves(fast) == pytest.approx(curves(eager), rel=1e-5)
    assert counters["stats"]["unique_graphs"] == 2  # A block, and the loss.


def test_a_tiny_learning_rate_moves_the_weights_in_bfloat16(folder):
    before = load_file(folder / "model" / "model.safetensors")
    trained(
        folder,
        optimizer={"lr": 1e-6, "weight_decay": 0.0},
        training={"mixed_precision_param": "bfloat16", "steps": 1},
    )
    for name, weight in weights(folder / "run").items():
        assert (weight - before[name]).abs().median() == pytest.approx(1e-6, rel=0.1), name


@pytest.mark.parametrize("lora", [{}, {"rank": 4}], ids=["full", "lora"])
def test_bfloat16_and_float8_follow_float32(folder, lora):
    plain = [line["loss"] for line in trained(folder, "plain", lora=lora)]
    half = trained(folder, "half", lora=lora, training={"mixed_precision_param": "bfloat16"})
    narrow = trained(folder, "narrow", lora=lora, model={"converters": ["float8"]})
    for lines, tolerance in [(half, 2e-3), (narrow, 1e-2)]:
        losses = [line["loss"] for line in lines]
        assert losses == pytest.approx(plain, rel=tolerance)
        assert losses != plain


def test_float8_validates_the_weights_that_it_exports(folder):
    validation = {"dataset": str(folder / "data.jsonl")}
    narrow = trained(folder, "narrow", model={"converters": ["float8"]}, validation=validation)
    exported = {"pretrained": str(folder / "narrow" / "export")}
    scored = trained(folder, "scored", model=exported, validation=validation)
    assert scored[0]["validation_loss"] == pytest.approx(narrow[-1]["validation_loss"], rel=1e-6)


@pytest.fixture
def poison(monkeypatch):
    """The numbers of the forward passes whose loss, and so whose gradient, is to be NaN."""
    bad, calls, forward = set(), [], Decoder.forward

    def poisoned(*args):
        calls.append(None)
        sums = forward(*args)
        return sums._replace(loss=sums.loss * (torch.nan if len(calls) in bad else 1))

    monkeypatch.setattr(Decoder, "forward", poisoned)
    return bad


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
def test_a_step_that_is_not_finite_is_skipped_and_reported(folder, poison, caplog, optimizer):
    constant = {"lr_scheduler": {"decay_ratio": 0.0}, "optimizer": {"name": optimizer}}
    poison.add(3)
    with caplog.at_level(logging.WARNING):
        lines = trained(folder, **constant)
    assert "Step 3 was skipped" in caplog.text
    assert lines[2]["loss"] is None

    trained(folder, "two", training={"steps": 2}, **constant)
    torch.testing.assert_close(weights(folder / "run"), weights(folder / "two"), atol=0, rtol=0)
    # The optimizer's state was spared too, so the run goes on.
    assert trained(folder, training={"steps": 5}, **constant)[-1]["loss"] > 0


def test_a_run_of_such_steps_stops_the_job(folder, poison):
    poison.update(range(2, 100))
    with pytest.raises(RunError, match="5 steps in a row, up to step 6"):
        train(tiny_job(folder, training={"steps": 20}))
    assert not (folder / "run" / "export").exists()


def test_metrics_count_real_tokens_and_log_the_steps_asked_for(folder):
    rows = [json.loads(line) for line in (folder / "data.jsonl").read_text().splitlines()]
    lines = trained(
        folder,
        training={"steps": None, "global_batch_size": 2},
        metrics={"log_freq": 3},
        validation={"dataset": str(folder / "data.jsonl"), "freq": 4},
    )
    last = lines[-1]
    assert [line["step"] for line in lines] == [0, 1, 3, 4, 5]
    assert lines[0].keys() == {"step", "validation_loss", "validation_accuracy"}
    assert last["tokens"] == sum(len(row["input_ids"]) for row in rows)
    assert last["mfu"] is None


def test_accuracy_is_the_share_of_examples_with_every_answer_token_right(folder):
    def write(name, answers):
        rows = [{"input_ids": [5, 6, *a], "labels": [-100, -100, *a]} for a in answers]
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    write("data.jsonl", [[7, 8]] * 8)
    write("held.jsonl", [[7, 8], [7, 9], [7], [9, 8], [7, 8]])
    lines = trained(
        folder, training={"steps": 25}, validation={"dataset": str(folder / "held.jsonl")}
    )
    assert lines[-1]["validation_accuracy"] == pytest.approx(3 / 5)


def test_running_out_of_memory_ends_with_advice(folder, monkeypatch):
    monkeypatch.setattr(Decoder, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match=r"ran out of memory\. The estimate is"):
        train(tiny_job(folder))


def test_a_job_that_cannot_fit_is_refused_before_it_starts(folder):
    with pytest.raises(JobError, match="does not fit"):
        train(tiny_job(folder, job={"memory_gib": 1e-6}))
    assert not (folder / "run").exists()


def test_torchtitans_debug_job_trains_with_only_its_paths_overridden(tmp_path, samples):
    from titanlite.config.load import load_job

    paths = {
        "job.dump_folder": tmp_path,
        "model.hf_assets_path": samples / "tokenizers" / "hf_tokenizer",
        "training.dataset_path": samples / "data" / "c4.jsonl",
    }
    job = load_job(
        samples / "torchtitan_jobs" / "llama3_debug_model.toml",
        [f"--{key}={path}" for key, path in paths.items()],
    )
    assert train(job.updated(training={"seq_len": 32})) == 0  # Shorter rows, to be quick.
    lines = metrics(tmp_path)
    assert [line["lr"] / 8e-4 for line in lines] == pytest.approx(
        [0.5, 1, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8]
    )
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.5
