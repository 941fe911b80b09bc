"""The xla device in one process, on the real torch-xla, against the CPU back end."""

import logging
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.objectives import rows
from tests.tiny import curves, reference_model, tiny_job, trained, write_examples
from titanlite.commands.precompile import _take_steps
from titanlite.config.schema import PROJECTIONS
from titanlite.errors import JobError
from titanlite.kernels.attention import Masked
from titanlite.launch.ranks import Rank
from titanlite.run.setup import on_device
from titanlite.run.trainer import Trainer

torch_xla = pytest.importorskip("torch_xla")
torch_xla.device()  # Autograd serves only the devices that exist at a process's first backward.

from torch_xla.debug import metrics as counters  # noqa: E402

from titanlite.backends.trainium.xla import XlaDevice  # noqa: E402

XLA = {"job": {"device": "xla"}}
# The rate passes through exactly 0, and an epoch ends in a partial batch.
SECTIONS = {
    "training": {
        "steps": 8,
        "global_batch_size": 3,
        "local_batch_size": 2,
        "mixed_precision_param": "float32",
    },
    "lr_scheduler": {"warmup_steps": 2, "total_steps": 6, "decay_type": "cosine"},
    "validation": {"holdout": 0.2, "freq": 2},
    "checkpoint": {"interval": 3, "keep_latest_k": 0},
}
LORA = {"rank": 3, "targets": [*PROJECTIONS, "embed_tokens", "lm_head"]}


def graphs():
    return counters.counter_value("UncachedCompile") or 0


def exported(run):
    return load_file(next(run.glob("*/*.safetensors")))


def prepare(folder, family="qwen3", **fields):
    reference_model(family, folder / "model", **fields)
    write_examples(folder / "data.jsonl", count=40)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("xla"))


@pytest.fixture(scope="module")
def on_cpu(folder):
    return trained(folder, "cpu", **SECTIONS)


def test_precompiling_leaves_training_nothing_to_compile_and_it_matches_the_cpu(folder, on_cpu):
    before = graphs()
    _take_steps(tiny_job(folder, "xla", **XLA, **SECTIONS))
    assert not (folder / "xla").exists()
    compiled = graphs()
    assert 0 < compiled - before <= 6

    lines = trained(folder, "xla", **XLA, **SECTIONS)
    assert graphs() == compiled
    assert lines[-1]["lr"] == 0
    assert curves(lines) == pytest.approx(curves(on_cpu), abs=1e-4)
    ours, theirs = exported(folder / "xla"), exported(folder / "cpu")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    # Any other counter of this kind is an operator that fell back to the host in mid-graph.
    fallbacks = {name for name in counters.counter_names() if name.startswith("aten::")}
    assert fallbacks <= {"aten::_local_scalar_dense"}


@pytest.mark.parametrize(("objective", "family"), [("classify", "gpt2"), ("dpo", "qwen3")])
def test_an_objective_matches_the_cpu_with_only_precompiled_graphs(tmp_path, objective, family):
    rows.write_inputs(tmp_path)
    reference_model(family, tmp_path / "bytes", vocab_size=rows.VOCABULARY)
    sections = rows.sections(tmp_path, objective, **SECTIONS)
    before = graphs()
    _take_steps(tiny_job(tmp_path, "xla", **XLA, **sections))
    compiled = graphs()
    assert 0 < compiled - before <= 7

    ours, theirs = trained(tmp_path, "xla", **XLA, **sections), trained(tmp_path, "cpu", **sections)
    assert graphs() == compiled
    assert curves(ours) == pytest.approx(curves(theirs), abs=1e-4)
    ours, theirs = exported(tmp_path / "xla"), exported(tmp_path / "cpu")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    fallbacks = {name for name in counters.counter_names() if name.startswith("aten::")}
    assert fallbacks <= {"aten::_local_scalar_dense"}


def test_a_cpu_s_checkpoint_resumes(folder, on_cpu, caplog):
    shutil.copytree(folder / "cpu", folder / "resumed", ignore=shutil.ignore_patterns("*-[68]"))
    shutil.rmtree(folder / "resumed" / "export")
    lines = trained(folder, "resumed", **XLA, **SECTIONS)
    assert curves(lines) == pytest.approx(curves(on_cpu), abs=1e-4)
    assert "Recompiled" not in caplog.text


def test_lora_with_recomputation_and_a_window_matches_the_cpu(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(Masked, "BAND", 32)
    caplog.set_level(logging.INFO, "titanlite")
    folder = prepare(tmp_path, "qwen2")
    sections = SECTIONS | {"lora": LORA, "activation_checkpoint": {"mode": "full"}}
    ours, theirs = trained(folder, "xla", **XLA, **sections), trained(folder, "cpu", **sections)
    assert curves(ours) == pytest.approx(curves(theirs), abs=1e-4)
    ours, theirs = exported(folder / "xla"), exported(folder / "cpu")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    reports = re.findall(r"(Compiled|Recompiled) \d+ graph\(s\) for (\w+)", caplog.text)
    assert reports == [("Compiled", work) for work in ("loading", "validation", "training")]


def test_recomputation_repeats_the_dropout(tmp_path, caplog):
    folder = prepare(tmp_path, num_hidden_layers=1)
    lora = {"rank": 3, "dropout": 0.5, "targets": ["q_proj", "down_proj"]}
    sections = XLA | {"lora": lora, "training": {"steps": 4, "local_batch_size": 2}}
    kept, recomputed = (
        trained(folder, mode, **sections, activation_checkpoint={"mode": mode})
        for mode in ("none", "full")
    )
    assert curves(recomputed) == pytest.approx(curves(kept), abs=1e-5)
    plain = trained(folder, "plain", lora=lora | {"dropout": 0.0}, training=sections["training"])
    assert kept[-1]["grad_norm"] != pytest.approx(plain[-1]["grad_norm"], rel=0.01)
    assert "Recompiled" not in caplog.text


def test_in_bfloat16_a_tiny_rate_still_moves_the_float32_masters(tmp_path):
    folder = prepare(tmp_path, num_hidden_layers=1)
    sections = {"optimizer": {"lr": 1e-6, "weight_decay": 0.0}}
    ours = trained(folder, "xla", **XLA, **sections, training={"mixed_precision_param": "bfloat16"})
    theirs = trained(folder, "cpu", **sections)
    assert curves(ours) == pytest.approx(curves(theirs), rel=0.02)
    start, end = load_file(folder / "model" / "model.safetensors"), exported(folder / "xla")
    for name, weight in end.items():
        assert 5e-7 < (weight - start[name]).abs().max() < 3e-6


def test_a_step_that_is_not_finite_changes_nothing(folder):
    with on_device(tiny_job(folder, "skipped", **XLA, **SECTIONS)) as (setup, device):
        trainer = Trainer(setup.inputs, device)
        trainer.load(None)
        trainer.engine.weights()["model.norm.weight"].local[0] = torch.inf
        trainer.engine.refresh()
        device.flush()
        before = {key: shard.local.clone() for key, shard in trainer.engine.state().items()}
        batches = setup.corpus.batches(3, 0, 1, None)
        (loss, *_), _ = trainer.train_step(next(batches), 1, 0.1)()
        batches.close()
        after = {key: shard.local for key, shard in trainer.engine.state().items()}
    assert not np.isfinite(loss)
    assert trainer.engine.updates.item() == 0
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_a_recompile_after_warm_up_is_reported_with_its_step(folder, caplog):
    device = XlaDevice(tiny_job(folder, **XLA), Rank())
    for step, size in enumerate([3, 3, 3, 3, 5, 5], 1):
        with device.watching("training", step):
            result = device.put(np.ones(size, np.float32)).cumsum(0)
            device.flush()
        assert result.cpu()[-1] == size
    (warning,) = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert warning.startswith("Recompiled 1 graph(s) for training at step 5")


def test_ranks_whose_collectives_would_do_nothing_are_refused(folder):
    with pytest.raises(JobError, match="sees 1 of the job's 2 ranks"):
        XlaDevice(tiny_job(folder, **XLA), Rank(0, 0, 2, 2))
