"""The reference stays the model that the run started from, and each example is scored once."""

import json
import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.objectives.rows import sections
from tests.tiny import curves, trained
from titanlite.cli import main
from titanlite.errors import RunError
from titanlite.run.trainer import Trainer

VALIDATION = {"holdout": 0.2, "freq": 2}


@pytest.fixture
def scored(monkeypatch):
    """The tokens of each example that has been scored for the reference."""
    examples, per_token = [], Trainer.per_token

    def recording(self, batch, function):
        examples.extend(tuple(batch.input_ids.ravel()[at]) for at in self.examples(batch).slices)
        return per_token(self, batch, function)

    monkeypatch.setattr(Trainer, "per_token", recording)
    return examples


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("dpo", {}),
        ("kto", {"lora": {"rank": 4, "dropout": 0.2}}),
        ("dpo", {"data": {"streaming": True}}),
    ],
    ids=["dpo", "kto-lora", "stream"],
)
def test_a_resumed_run_matches_an_unbroken_one_even_without_the_cache(folder, name, more):
    job = sections(folder, name, training={"steps": 6}, validation=VALIDATION, **more)
    job["checkpoint"] = {"interval": 3}
    unbroken = trained(folder, **job)
    shutil.rmtree(folder / "run" / "checkpoint" / "step-6")
    shutil.rmtree(folder / "cache" / "reference")

    assert curves(trained(folder, **job)) == pytest.approx(curves(unbroken), rel=1e-4)
    assert unbroken[0]["validation_loss"] == pytest.approx(math.log(2) if name == "dpo" else 0.5)
    assert unbroken[0]["validation_rewards/margins"] == 0


def test_eval_compares_a_checkpoint_with_the_starting_weights(folder, capsys):
    last = trained(folder, **sections(folder, "dpo", validation=VALIDATION))[-1]
    shutil.rmtree(folder / "cache" / "reference")
    capsys.readouterr()

    assert main(["eval", str(folder / "run" / "job.toml"), "--json"]) == 0

    result = json.loads(capsys.readouterr().out)
    assert last["validation_rewards/margins"] != 0
    for name in ("loss", "rewards/margins", "rewards/accuracies"):
        assert result[name] == pytest.approx(last[f"validation_{name}"], abs=1e-5)


def test_an_example_is_scored_once_for_all_epochs_and_runs(folder, scored):
    trained(folder, **sections(folder, "dpo", training={"steps": 12}))
    assert len(scored) == len(set(scored)) == 60

    trained(folder, "again", **sections(folder, "dpo", objective={"beta": 0.5}, lora={"rank": 2}))
    assert len(scored) == 60


def test_only_the_examples_after_the_first_step_and_up_to_the_last_are_scored(folder, scored):
    first, second = trained(folder, **sections(folder, "dpo", training={"steps": 2}))
    assert first["loss"] == pytest.approx(math.log(2))
    assert sum(map(len, scored)) == second["tokens"] - first["tokens"]


def test_a_reference_that_is_not_finite_is_refused_and_not_cached(folder):
    weights = load_file(path := folder / "bytes" / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * math.nan}, path)
    with pytest.raises(RunError, match="cannot be the reference"):
        trained(folder, **sections(folder, "dpo"))
    assert not (folder / "cache" / "reference").exists()
