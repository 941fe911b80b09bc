"""Sharing prefixes changes how a step is computed, and none of its results."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from tests.run.test_against_transformers import assert_follows
from tests.run.test_gpu_path import rehearse  # noqa: F401
from tests.tiny import curves, reference_model, related_examples, tiny_job, trained, write_rows
from titanlite.cli import main

OFF = {"share_prefixes": False}
TRAINING = {"global_batch_size": 6, "local_batch_size": 2}


@pytest.fixture
def rows(folder):
    return write_rows(folder / "data.jsonl", related_examples(60, 40, seed=0))


def assert_same_run(folder, lines, **sections):
    data = sections.pop("data", {}) | OFF
    unshared = trained(folder, "unshared", data=data, **sections)
    assert curves(lines) == pytest.approx(curves(unshared), abs=1e-4)
    for key in ("tokens", "validation_accuracy"):
        assert lines[-1].get(key) == unshared[-1].get(key)
    assert lines[-1]["computed_tokens"] < 0.9 * lines[-1]["tokens"]
    assert unshared[-1]["computed_tokens"] == unshared[-1]["tokens"]
    files = (next((folder / run).glob("*/*.safetensors")) for run in ("run", "unshared"))
    torch.testing.assert_close(*map(load_file, files), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "seed"), [("qwen3", 1), ("qwen2", 2), ("mistral", 3)])
def test_the_steps_are_those_of_transformers_on_each_example_alone(tmp_path, family, seed):
    model = reference_model(family, tmp_path / "model")
    # The reference finds an example's labels by its tokens, so duplicates get the same ones.
    examples = related_examples(60, 40, seed)
    by_tokens = {tuple(row["input_ids"]): row for row in examples}
    rows = write_rows(tmp_path / "data.jsonl", [by_tokens[tuple(r["input_ids"])] for r in examples])

    # Where a gradient is below eps, AdamW multiplies its rounding error by the rate over eps.
    sections = {"training": TRAINING, "optimizer": {"eps": 1e-5}}

    lines = trained(tmp_path, **sections)

    assert_follows(model, tiny_job(tmp_path, **sections), rows, lines)
    assert_same_run(tmp_path, lines, **sections)


@pytest.mark.parametrize(
    "sections",
    [
        {"lora": {"rank": 4}, "activation_checkpoint": {"mode": "full"}},
        {"activation_checkpoint": {"mode": "selective", "selective_ac_option": "op"}},
        {"data": {"streaming": True}},
        {"validation": {"holdout": 0.3, "freq": 1}},
    ],
    ids=["lora", "selective", "stream", "validation"],
)
def test_other_features_give_the_same_run(folder, rows, sections):
    assert_same_run(
        folder, trained(folder, training=TRAINING, **sections), training=TRAINING, **sections
    )


def test_a_gpus_fixed_shapes_save_whole_micro_batches_in_one_graph(folder, rows, rehearse):  # noqa: F811
    rehearse()
    sections = {"training": TRAINING | {"local_batch_size": 1}, "compile": {"enable": True}}
    lines = trained(folder, **sections)
    assert counters["stats"]["unique_graphs"] == 2  # A block, and the loss.
    assert_same_run(folder, lines, **sections)


def test_the_summary_and_the_plan_say_what_is_saved(folder, rows, capfd):
    trained(folder)
    assert main(["train", str(folder / "run" / "job.toml"), "--job.restart"]) == 0
    assert "of the tokens need computing" in "".join(capfd.readouterr())
    assert main(["plan", str(folder / "run" / "job.toml"), "--json"]) == 0
    starts = {tuple(r["input_ids"][: n + 1]) for r in rows for n in range(len(r["input_ids"]))}
    share = len(starts) / sum(len(row["input_ids"]) for row in rows)
    assert json.loads(capfd.readouterr().out)["computed_fraction"] == pytest.approx(share, abs=0.02)
