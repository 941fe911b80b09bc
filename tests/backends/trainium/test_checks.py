"""What is refused before compiling, and whether the shipped jobs fit their instances."""

import json
from dataclasses import replace

import pytest

from tests.conftest import ROOT
from tests.tiny import FAMILIES, SHAPE, tiny_job, write_examples
from titanlite.backends.hardware import named_hardware
from titanlite.backends.trainium.checks import for_trainium
from titanlite.config.load import load_job
from titanlite.errors import JobError
from titanlite.models.source import open_model
from titanlite.planning.choose import make_plan
from titanlite.train import train

TRN1 = named_hardware("trn1.32xlarge")


def test_all_faults_are_reported_together(tmp_path):
    job = tiny_job(
        tmp_path,
        model={"converters": ["float8"]},
        optimizer={"name": "Muon"},
        training={"seq_len": 50},
        parallelism={"tensor_parallel_degree": 8},
    )
    with pytest.raises(JobError, match=r"(?s)float8.*Muon.*seq_len = 50.*: 56"):
        for_trainium(job, TRN1)
    assert for_trainium(job, named_hardware("8xH100")) == job


@pytest.mark.parametrize(
    ("devices", "variable"),
    [
        ("trn1.2xlarge", "NEURON_EXTRACT_GRAPHS_ONLY"),
        ("trn2.3xlarge", "TORCH_NEURONX_COMPILE_ONLY"),
    ],
)
def test_graphs_that_are_not_run_give_no_checkpoint(tmp_path, monkeypatch, devices, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(JobError, match=f"{variable} is set.*titanlite precompile"):
        for_trainium(tiny_job(tmp_path), named_hardware(devices))


def test_muon_runs_on_the_native_stack_only(tmp_path):
    job = tiny_job(tmp_path, optimizer={"name": "Muon"})
    assert for_trainium(job, named_hardware("trn2.48xlarge")) == job
    with pytest.raises(JobError, match="Muon"):
        for_trainium(job, named_hardware("trn2.48xlarge", device="xla"))


def test_groups_that_the_chips_cannot_form_are_refused(tmp_path):
    with pytest.raises(JobError, match="cannot connect 6 ranks"):
        for_trainium(tiny_job(tmp_path), replace(TRN1, count=6, per_node=6))
    job = tiny_job(tmp_path, parallelism={"tensor_parallel_degree": 8})
    with pytest.raises(JobError, match="Use 4, 16 or 32"):
        for_trainium(job, named_hardware("trn2.48xlarge", device="xla"))


def test_settings_for_a_gpu_s_speed_give_way_with_a_notice_each(tmp_path, caplog):
    job = tiny_job(
        tmp_path,
        data={"isolate_documents": False},
        compile={"enable": True},
        activation_checkpoint={"mode": "selective", "selective_ac_option": "op"},
        parallelism={"data_parallel_replicate_degree": 2, "data_parallel_shard_degree": 16},
    )
    job = for_trainium(job, TRN1)
    assert len(caplog.records) == 4
    assert (job.compile.enable, job.activation_checkpoint.mode) == (False, None)
    layout = job.parallelism
    assert (layout.data_parallel_replicate_degree, layout.data_parallel_shard_degree) == (1, 32)


def test_a_job_that_does_not_fit_stops_before_the_sdk_is_touched(instance, tmp_path):
    instance("trn1.2xlarge", 1)
    write_examples(tmp_path / "data.jsonl")
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps(
            SHAPE | FAMILIES["mistral"] | {"intermediate_size": 2**20, "num_hidden_layers": 16}
        )
    )
    job = tiny_job(
        tmp_path, job={"device": "auto"}, model={"pretrained": None, "flavor": str(config)}
    )
    with pytest.raises(JobError, match="does not fit"):
        train(job)


@pytest.mark.parametrize(
    ("name", "size", "devices", "layout"),
    [
        ("llama2_7b_dolly", ("llama2", "7B"), "trn1.32xlarge", (1, 4, 8)),
        ("qwen3_8b_lora_recipes", ("qwen3", "8B"), "trn1.32xlarge", (1, 4, 8)),
        ("qwen3_classify_pairs", ("qwen3", "0.6B"), "trn1.2xlarge", (1, 1, 2)),
    ],
)
def test_a_shipped_job_fits_its_instance(name, size, devices, layout):
    overrides = ["--model.name", size[0], "--model.flavor", size[1]]  # The same shape, with no Hub.
    job = load_job(ROOT / "train_configs" / "trainium" / f"{name}.toml", overrides)
    hardware = named_hardware(devices)
    plan = make_plan(for_trainium(job, hardware), open_model(job.model).architecture, hardware)
    assert plan.fits
    assert plan.layout == layout
