"""Finding the chips and their SDK, and the environment that ranks get."""

import os
import socket

import pytest

from tests.tiny import tiny_job
from titanlite.backends.choose import count_devices, device_kind, find_hardware
from titanlite.backends.trainium import detect
from titanlite.backends.trainium.environment import neuron_environment
from titanlite.errors import JobError


@pytest.fixture
def job(tmp_path):
    return tiny_job(tmp_path, job={"device": "auto"})


@pytest.mark.parametrize(
    ("name", "chips", "stack", "ranks", "gib"),
    [
        ("trn1.2xlarge", 1, "xla", 2, 16),
        ("trn1n.32xlarge", 16, "xla", 32, 16),
        ("trn2.48xlarge", 16, "neuron", 64, 24),
        ("trn2u.48xlarge", 16, "xla", 64, 24),
        ("trn3s.48xlarge", 16, "neuron", 64, 36),
    ],
)
def test_auto_finds_the_stack_and_the_ranks(instance, job, name, chips, stack, ranks, gib):
    instance(name, chips, [stack])
    hardware = find_hardware(job)
    assert (hardware.kind, hardware.count, hardware.memory_gib) == (stack, ranks, gib)


def test_the_user_s_choice_of_cores_sets_the_rank_count(instance):
    instance("trn2.48xlarge", 16)
    os.environ["NEURON_LOGICAL_NC_CONFIG"] = "1"
    assert count_devices("auto") == 128
    os.environ["NEURON_RT_VISIBLE_CORES"] = "4-7,8,9"
    assert count_devices("auto") == 6
    for cores in ("all", "0-3,8", "3,2", "7-0", "0-999999999999"):
        os.environ["NEURON_RT_VISIBLE_CORES"] = cores
        with pytest.raises(JobError, match=f"NEURON_RT_VISIBLE_CORES is '{cores}'"):
            count_devices("auto")


def test_an_unpaired_core_has_half_of_a_ranks_memory_and_speed(instance):
    instance("trn2.48xlarge", 16)
    assert detect.find_trainium().share_of_rank == 1
    os.environ["NEURON_LOGICAL_NC_CONFIG"] = "1"
    assert detect.find_trainium().share_of_rank == 0.5


@pytest.mark.parametrize(
    ("name", "stacks", "asked", "message"),
    [
        ("trn1.32xlarge", [], "auto", "neuronx-distributed, from Neuron SDK 2.28"),
        ("trn1.32xlarge", ["neuron"], "auto", "neuronx-distributed, from Neuron SDK 2.28"),
        ("trn1.32xlarge", ["neuron"], "neuron", "does not run on trn1.32xlarge.*--job.device xla"),
        ("trn2.48xlarge", [], "auto", "TorchNeuron.*2.33 or later"),
        ("trn2.48xlarge", ["xla"], "neuron", "TorchNeuron.*Or use --job.device xla"),
        ("inf2.xlarge", ["xla"], "auto", "inf2.xlarge are not Trn1.*--job.device cpu"),
    ],
)
def test_a_missing_sdk_is_named_and_the_cpu_is_not_taken(instance, name, stacks, asked, message):
    instance(name, 1, stacks)
    with pytest.raises(JobError, match=message):
        device_kind(asked)
    assert device_kind("cpu") == "cpu"


@pytest.mark.parametrize("asked", ["xla", "neuron"])
def test_without_a_chip_the_devices_are_refused(instance, monkeypatch, asked):
    monkeypatch.setattr(detect, "find_spec", lambda name: None)
    with pytest.raises(JobError, match="no Neuron chip"):
        device_kind(asked)


def test_the_native_stack_is_known_by_its_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "torch_neuronx-2.14.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: torch-neuronx\nVersion: 2.14\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not detect._installed("neuron")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_neuronx = torch_neuronx:load\n")
    assert detect._installed("neuron")


def test_the_environment_keeps_what_the_user_has_set(instance, job):
    assert neuron_environment(job, nodes=2) == {}
    instance("trn1.32xlarge", 16)
    assert neuron_environment(job.updated(job={"device": "cpu"}), nodes=2) == {}
    alone = neuron_environment(job, nodes=1)
    assert "--model-type transformer" in alone["NEURON_CC_FLAGS"]
    assert "--enable-saturate-infinity" in alone["NEURON_CC_FLAGS"]
    assert alone["NEURON_COMPILE_CACHE_URL"].startswith(os.environ["TITANLITE_CACHE"])
    assert not {"FI_PROVIDER", "TORCHELASTIC_RUN_ID"} & alone.keys()

    os.environ.update(NEURON_CC_FLAGS="-O1", RANK="3", LOCAL_RANK="3", WORLD_SIZE="64")
    of_a_rank = neuron_environment(job, nodes=2)
    assert "NEURON_CC_FLAGS" not in of_a_rank
    assert f"/{socket.gethostname()}/" in of_a_rank["NEURON_COMPILE_CACHE_URL"]
    assert {"FI_PROVIDER", "TORCHELASTIC_RUN_ID"} <= of_a_rank.keys()


def test_the_native_stack_gets_a_lasting_cache(instance, job):
    instance("trn2.48xlarge", 16, ["neuron"])
    cache = neuron_environment(job, nodes=1)["TORCH_NEURONX_NEFF_CACHE_DIR"]
    assert cache.startswith(os.environ["TITANLITE_CACHE"])
