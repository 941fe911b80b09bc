import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny import SHAPE
from titanlite.config.schema import Lora, Model
from titanlite.errors import JobError
from titanlite.models.architecture import Architecture
from titanlite.models.parameters import parameters
from titanlite.models.read_config import read_architecture
from titanlite.models.rope import rope_frequencies
from titanlite.models.sizes import SIZES
from titanlite.models.source import open_model

LLAMA = {"model_type": "llama", **SHAPE}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gptj"}, "gptj"),
        ({"model_type": "qwen3_moe", "num_experts": 8}, "mixture of experts"),
        ({"quantization_config": {"bits": 4}}, "quantized base"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "without low_freq_factor"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers: .* 4096"),
        ({"vocab_size": 10**30}, "vocab_size"),
        ({"rope_theta": float("inf")}, "rope_theta"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_scaling": {"type": "linear", "factor": float("nan")}}, "factor must be a number"),
        ({"rope_scaling": {"type": "yarn", "factor": "4"}}, "factor must be a number"),
        ({"rope_scaling": 4}, "rope_scaling must be a table"),
        ({"model_type": ["llama"]}, "model_type must be text"),
    ],
)
def test_what_the_decoder_lacks_is_refused_by_name(fields, named):
    with pytest.raises(JobError, match=named):
        read_architecture(LLAMA | fields)


def test_a_misspelt_override_gets_the_nearest_field():
    with pytest.raises(JobError, match="Did you mean num_hidden_layers"):
        read_architecture(LLAMA, {"num_layers": 8})
    with pytest.raises(JobError, match=r"not a field of the config\. The fields are .*hidden_size"):
        read_architecture(LLAMA, {"depth": 8})


def test_both_spellings_of_rope_mean_the_same_and_either_overrides_the_other():
    old = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    new = {"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 2.0}}
    expected = 500.0 ** -(torch.arange(4) / 4) / 2
    other = {"rope_parameters": {"rope_theta": 7.0, "rope_type": "default"}}
    for config, overrides in [(old, {}), (new, {}), (other, old), (old | {"rope_theta": 7}, new)]:
        frequencies, _ = rope_frequencies(read_architecture(LLAMA | config, overrides))
        torch.testing.assert_close(frequencies, expected)


def assert_transformers_builds_the_same(architecture, config):
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    shapes = {name: tuple(weight.shape) for name, weight in theirs.named_parameters()}
    assert {name: p.shape for name, p in parameters(architecture, Lora()).items()} == shapes
    rope = type(theirs.model.rotary_emb)(theirs.config)
    torch.testing.assert_close(rope_frequencies(architecture)[0], rope.inv_freq, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("name", "flavor"), [(n, f) for n in SIZES for f in SIZES[n]])
def test_transformers_opens_every_built_in_size(name, flavor):
    model = Model(name=name, flavor=flavor, config={"num_hidden_layers": 1})
    architecture = open_model(model).architecture
    assert_transformers_builds_the_same(architecture, architecture.to_config())


@pytest.mark.parametrize("file", ["Mistral-7B-v0.1", "Qwen2.5-7B", "Llama-2-7b", "Llama-3.2-1B"])
def test_real_configs_mean_what_they_mean_to_transformers(samples, file):
    config = json.loads((samples / "model_configs" / f"{file}.json").read_text())
    architecture = read_architecture(config)
    assert_transformers_builds_the_same(architecture, config)
    assert set(architecture.windows) == {4096 if "Mistral" in file else None}


@pytest.mark.parametrize(
    ("name", "flavor", "file"),
    [
        ("llama2", "7B", "Llama-2-7b"),
        ("llama3", "1B", "Llama-3.2-1B"),
        ("llama3", "8B", "Llama-3.1-8B"),
        ("llama3", "70B", "Llama-3.1-70B"),
        *[("qwen3", size, f"Qwen3-{size}") for size in ("0.6B", "8B", "32B")],
    ],
)
def test_a_built_in_size_is_the_published_model(samples, name, flavor, file):
    computed = set(Architecture.model_fields) - {"max_window_layers", "sliding_window"}
    ours = open_model(Model(name=name, flavor=flavor)).architecture
    real = open_model(Model(flavor=str(samples / "model_configs" / f"{file}.json"))).architecture
    assert ours.model_dump(include=computed) == real.model_dump(include=computed)
