"""Every job file that ships, and every TOML block in the docs."""

import re

import pytest
import tomli

from tests.conftest import ROOT
from titanlite.config.load import job_from, load_job
from titanlite.config.objectives import with_objective_defaults
from titanlite.models.source import open_model

JOBS = sorted((ROOT / "train_configs").rglob("*.toml"))
BLOCKS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, block in enumerate(re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.name)
def test_a_shipped_job_loads(path):
    job = load_job(path)
    assert job.model.pretrained or open_model(job.model).tokenizer


@pytest.mark.parametrize("block", BLOCKS)
def test_a_job_in_the_docs_loads(block, tmp_path):
    document = tomli.loads(block)
    if extended := document.pop("extends", None):
        assert any(path.name == extended.rpartition("/")[2] for path in JOBS)
    model = document.setdefault("model", {})
    if "flavor" not in model:
        model.setdefault("pretrained", "some/model")
    if "mix" not in document.get("data", {}):
        document.setdefault("training", {}).setdefault("dataset", "python_docs")
    job = job_from(document)  # If it names no objective, its rows would decide the default rate.
    assert with_objective_defaults(job, job.objective.name or "next_token").optimizer.lr > 0
