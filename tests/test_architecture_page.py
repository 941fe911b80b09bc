"""docs/architecture.md is true: its examples train, and the files that it names exist."""

import re
import sys

import pytest
import tomli
import torch
from peft import PeftModel
from pydantic import create_model
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.conftest import ROOT
from tests.run.test_against_transformers import assert_follows, steps_of
from tests.tiny import reference_model, tiny_job, trained, write_examples
from titanlite import objectives
from titanlite.models import families

PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))


def add_example(package, name, folder, monkeypatch):
    """Until the test ends, the package has the page's file `name`.py. Returns its module's name."""
    module = f"{package.__name__}.{name}"
    (folder / "added").mkdir()
    (folder / "added" / f"{name}.py").write_text(EXAMPLES[module.replace(".", "/") + ".py"])
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder / "added")])
    return module


@pytest.fixture
def arcee(tmp_path, monkeypatch):
    """Transformers' Arcee, while titanlite has the page's family."""
    module = add_example(families, "arcee", tmp_path, monkeypatch)
    monkeypatch.setattr(tiny, "FAMILIES", {})
    exec(EXAMPLES["tests/tiny.py"], {"FAMILIES": tiny.FAMILIES})
    yield reference_model("arcee", tmp_path / "model")
    monkeypatch.undo()
    # Families are found as subclasses, and this one may outlive its module. Give it a new parent.
    sys.modules.pop(module).Arcee.__bases__ = (create_model("Retired"),)
    assert "arcee" not in families.families()


def test_the_new_family_takes_the_steps_that_transformers_takes(tmp_path, arcee):
    rows = write_examples(tmp_path / "data.jsonl")

    assert_follows(arcee, tiny_job(tmp_path), rows, trained(tmp_path))

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "export")
    assert type(exported) is type(arcee)
    torch.testing.assert_close(exported.state_dict(), arcee.state_dict(), atol=1e-4, rtol=0)


def test_default_lora_adapts_the_new_familys_projections_as_peft_does(tmp_path, arcee):
    rows, lora = write_examples(tmp_path / "data.jsonl"), {"rank": 4}
    trained(tmp_path, "start", lora=lora, optimizer={"lr": 0.0}, training={"steps": 1})
    start = PeftModel.from_pretrained(arcee, tmp_path / "start" / "adapter", is_trainable=True)

    adapted = {name.rpartition(".")[2] for name in start.targeted_module_names}
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"}
    assert_follows(start, tiny_job(tmp_path), rows, trained(tmp_path, lora=lora))


def test_the_new_objective_has_the_loss_and_gradient_of_plain_pytorch(tmp_path, monkeypatch):
    module = add_example(objectives, "focal", tmp_path, monkeypatch)
    model = reference_model("llama2", tmp_path / "model")
    rows = write_examples(tmp_path / "data.jsonl")

    (line,) = trained(tmp_path, objective={"name": f"{module}:Focal"}, training={"steps": 1})

    del sys.modules[module]
    losses = []
    for row in next(steps_of(tiny_job(tmp_path), rows)):
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        losses.append(
            torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels >= 0]
        )
    plain = torch.cat(losses)
    focal = ((1 - (-plain).exp()) ** 2 * plain).mean()
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(focal, list(model.parameters())))
    expected = {
        "loss": focal.item(),
        "cross_entropy": plain.mean().item(),
        "grad_norm": norm.item(),
    }
    assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_the_layers_are_those_of_the_import_contract():
    project = tomli.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    table = PAGE.partition("## Layers")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    listed = [" | ".join(re.findall(r"`(\w+)", cell)) for cell in cells]
    assert listed == project["tool"]["importlinter"]["contracts"][0]["layers"]


def test_every_path_on_the_page_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    assert paths
    assert not [p for p in paths if not ((ROOT / p).exists() or (ROOT / "titanlite" / p).exists())]
