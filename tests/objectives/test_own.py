"""A user's own objective, `module:Class`."""

import re
import sys

import pytest

from tests.conftest import ROOT
from tests.objectives.rows import sections
from tests.tiny import curves, metrics, tiny_job, trained
from titanlite.cli import main
from titanlite.config.write import job_toml
from titanlite.errors import JobError

ONLY_A_METRIC = """
from titanlite.objectives.base import Objective, Sums

class Mistaken(Objective):
    def __call__(self, head, targets):
        metrics = {"cross_entropy": head.cross_entropy(targets.labels)[0].detach()}
        return Sums(head.log_probs(targets.labels).log_probs.sum(), targets.real.sum(), metrics)
"""


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])


def test_the_example_in_the_docs_trains_from_beside_its_job_file(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/objectives.md").read_text(), re.S)
    (folder / "hinge.py").write_text(code)
    job = tiny_job(folder, **sections(folder, "hinge:Hinge", objective={"beta": 0.2}))
    (folder / "job.toml").write_text(job_toml(job, {}))
    dpo = trained(folder, "dpo", **sections(folder, "dpo", objective={"beta": 0.2}))

    assert main(["train", str(folder / "job.toml")]) == 0

    # At a margin of 0, the hinge is 1, and is twice as steep as DPO's loss.
    assert curves(metrics(folder / "run"))[:2] == pytest.approx([1, 2 * dpo[0]["grad_norm"]])


def test_a_cross_entropy_that_is_left_out_of_the_loss_is_refused(folder, monkeypatch):
    (folder / "mistaken.py").write_text(ONLY_A_METRIC)
    monkeypatch.chdir(folder)
    with pytest.raises(JobError, match="no_grad"):
        trained(folder, **sections(folder, "mistaken:Mistaken"))
    with pytest.raises(JobError, match=r"settings \(beta\)"):
        trained(folder, **sections(folder, "mistaken:Mistaken", objective={"beta": 0.2}))
    with pytest.raises(JobError, match="beside the job file"):
        trained(folder, **sections(folder, "absent:Mistaken"))
