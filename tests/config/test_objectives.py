from pathlib import Path

import pytest

from titanlite.config.load import load_job
from titanlite.config.write import job_toml
from titanlite.errors import JobError


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("objective.name = 'next_token'", {}),
        ("objective.name = 'simpo'", {"beta": 0.1, "simpo_gamma": 0.5}),
        (
            "objective = { name = 'dpo', loss_type = 'ipo', beta = 0.5 }",
            {"beta": 0.5, "loss_type": ["ipo"], "loss_weights": [1]},
        ),
        ("objective = { name = 'classify', labels = [1, 0] }", {"labels": ["1", "0"]}),
        ("objective = { name = 'a:B', beta = 2, settings.k = 'v' }", {"beta": 2, "k": "v"}),
    ],
)
def test_an_objective_gets_its_own_settings_also_from_a_runs_job_file(load, text, arguments):
    job = load(text)
    assert job.objective.arguments == arguments
    Path("again.toml").write_text(job_toml(job, {}))
    assert load_job("again.toml") == job


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("objective.name = 'ppo'", "expected next_token, dpo"),
        ("objective = { name = 'dpo', simpo_gamma = 1 }", "objective.name to simpo"),
        ("objective = { name = 'kto', settings.k = 1 }", "objective.name to module:Class"),
        ("objective = { name = 'dpo', loss_weights = [1, 2] }", "one weight for each"),
        ("objective = { name = 'classify', labels = ['a', 'a'] }", "each once"),
        ("data = { prompt = 'a', chosen = 'b' }", "data.rejected: data.chosen needs it"),
        ("data = { prompt = 'a', response = 'b', label = 'c' }", '"kto" or "classify"'),
        ("objective.name = 'dpo'\ndata.text = 'a'", "the objective is dpo"),
        ("objective.name = 'dpo'\ndata.train_on = 'all'", "data.train_on"),
        ("objective.name = 'reward'\ndata.isolate_documents = false", "each example by itself"),
        ("validation.patience = 2", "needs validation"),
    ],
)
def test_keys_that_do_not_go_with_the_objective_are_refused(load, text, words):
    with pytest.raises(JobError, match=words):
        load(text)


def test_patience_keeps_the_best_checkpoint(load):
    assert load("validation = { holdout = 0.1, patience = 2 }").checkpoint.keep_best


def test_a_users_module_is_found_beside_the_job_file(load):
    assert load("objective.name = 'losses:Mine'").objective.folder is None
    Path("losses.py").touch()
    assert load("objective.name = 'losses:Mine'").objective.folder == str(Path.cwd())
