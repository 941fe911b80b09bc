"""`titanlite check` passes what only rounds differently, and fails what computes something else."""

import math

import pytest
import torch

from titanlite.backends.hardware import named_hardware
from titanlite.backends.measured import load_rates
from titanlite.check import run as runner
from titanlite.check.cases import Case, Work, cases_for
from titanlite.check.compare import TOLERANCES, errors_of
from titanlite.check.inputs import STEPS, write_inputs
from titanlite.cli import main
from titanlite.config.load import job_from
from titanlite.data import prefixes
from titanlite.models.source import open_model
from titanlite.planning.choose import make_plan
from titanlite.train import train
from titanlite.watch.metrics_file import read_metrics


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    write_inputs(folder)
    return folder


def trained(case, inputs, name):
    assert train(job_from(case.job(inputs, inputs / name))) == 0
    return inputs / name


@pytest.fixture(scope="module")
def reference(inputs):
    return trained(Case("reference"), inputs, "reference")


@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
def test_rounding_passes_in_its_own_type_and_fails_in_float32(inputs, reference, precision):
    errors = errors_of(trained(Case("", precision=precision), inputs, precision), reference, inputs)
    assert errors.within(TOLERANCES[precision])
    assert not errors.within(TOLERANCES["float32"])


@pytest.mark.parametrize("fault", ["no causal mask", "no gradient for the keys"])
def test_a_faulty_kernel_fails_at_every_tolerance(inputs, reference, monkeypatch, fault):
    attend = torch.nn.functional.scaled_dot_product_attention

    def faulty(q, k, v, *_, **__):
        if fault == "no causal mask":
            return attend(q, k, v, enable_gqa=True)
        return attend(q, k.detach() + 0 * k, v, is_causal=True, enable_gqa=True)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", faulty)
    errors = errors_of(trained(Case(""), inputs, fault), reference, inputs)
    assert not any(errors.within(limits) for limits in TOLERANCES.values())


def test_the_shared_case_is_a_tree_on_a_gpu_and_its_reference_is_not(inputs, monkeypatch):
    (case,) = (c for c in cases_for("cpu", 1, True, True) if c.name == "shared prefixes")
    unshared = trained(Case("reference", case.work), inputs, "unshared")
    # A GPU's shapes are fixed, so it shares prefixes only if that saves a micro-batch.
    shares, real = [], prefixes.shared

    def counted(batch, capacity):
        trees = real(batch, capacity)
        shares.append(len(trees) * capacity / batch.input_ids.size)
        return trees

    monkeypatch.setattr(prefixes, "shared", counted)
    run = trained(case, inputs, "shared")

    assert len(shares) == STEPS and max(shares) < 1
    assert errors_of(run, unshared, inputs).within(TOLERANCES["float32"])
    *_, last = read_metrics(unshared / "metrics.jsonl")
    assert last["computed_tokens"] == last["tokens"]


def test_a_run_without_numbers_or_weights_is_infinitely_wrong(inputs, reference, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": null, "grad_norm": 1}\n')
    assert errors_of(tmp_path, reference, inputs) == (math.inf,) * 3


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 16])
def test_every_gpu_case_is_a_job_that_can_be_planned(inputs, ranks):
    cases = [case for case in cases_for("cuda", ranks, True, True) if not case.skipped]
    assert max(case.ranks for case in cases) == ranks
    for case in cases:
        job = job_from(case.job(inputs, inputs / "unused"))
        hardware = named_hardware(f"{case.ranks}xH100")
        assert make_plan(job, open_model(job.model).architecture, hardware).fits


def test_a_crash_names_its_cause_and_its_log(inputs):
    broken = Case("broken", Work(optimizer="Adam"))
    (result,) = runner.run_cases([broken], inputs, parallel=2)
    assert result.verdict == runner.FAILED
    assert "error: " in result.reason and result.reason.endswith("case-1.log")


@pytest.mark.parametrize("faulty", [True, False])
def test_the_command_shows_every_path_and_stores_rates_only_if_all_match(
    inputs, reference, monkeypatch, capsys, tmp_path, faulty
):
    def train_case(case, *_):
        if faulty and case.name == "sliding window":
            raise runner.CommandFailed("an illegal address")
        return tmp_path if faulty and case.name == "Muon" else reference

    (tmp_path / "metrics.jsonl").touch()
    monkeypatch.setenv("TITANLITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(runner, "_train", train_case)
    monkeypatch.setattr(runner, "measure_rates", lambda *_: {"float32": 1e11, "link": 1e9})

    assert main(["check", "--device", "cpu"]) == faulty

    lines = {line[:30].strip(): line for line in capsys.readouterr().out.splitlines()}
    assert lines["sliding window"].endswith("FAILED: an illegal address" if faulty else "ok")
    assert ("MISMATCH" in lines["Muon"]) == faulty
    assert lines["FSDP2"].endswith("ok")
    assert load_rates("CPU").link_bandwidth == (None if faulty else 1e9)
    assert bool(list(tmp_path.glob("titanlite-check-*"))) == faulty
