"""What GPT-2 does unlike the other families. `test_against_transformers.py` trains it."""

import json
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.tiny import reference_model, tiny_job, trained, write_examples
from titanlite.errors import JobError
from titanlite.models.generate import CachedAttention, Sampling, generate
from titanlite.models.read_config import read_architecture
from titanlite.run.loading import load_for_inference
from titanlite.run.open_inputs import open_inputs

IDS = torch.arange(5, 45)


def our_logits(decoder):
    attentions = [CachedAttention(None) for _ in decoder.architecture.windows]
    return decoder.logits(decoder.model(IDS, torch.arange(len(IDS)), attentions))


def opened(folder, **sections):
    return load_for_inference(open_inputs(tiny_job(folder, **sections)), None)


def test_a_file_without_the_prefix_and_with_mask_buffers_gives_the_same_logits(tmp_path):
    model = reference_model("gpt2", tmp_path / "model", n_inner=None)
    path = tmp_path / "model" / "model.safetensors"
    weights = {name.removeprefix("transformer."): w for name, w in load_file(path).items()}
    weights["h.0.attn.bias"] = torch.ones(1, 1, 64, 64, dtype=torch.uint8).tril()
    weights["h.1.attn.masked_bias"] = torch.tensor(-1e4)
    save_file(weights, path)

    torch.testing.assert_close(our_logits(opened(tmp_path)), model(IDS[None]).logits[0])


def test_dropout_falls_where_it_does_in_transformers(tmp_path):
    model = reference_model("gpt2", tmp_path / "model", embd_pdrop=0.2, resid_pdrop=0.3)
    decoder = opened(tmp_path)
    torch.testing.assert_close(our_logits(decoder), model.eval()(IDS[None]).logits[0])

    torch.manual_seed(1)
    ours = our_logits(decoder.train())
    torch.manual_seed(1)
    torch.testing.assert_close(ours, model.train()(IDS[None]).logits[0])


def test_generation_equals_transformers_and_ends_at_the_last_position(tmp_path):
    model = reference_model("gpt2", tmp_path / "model", eos_token_id=None, initializer_range=0.3)
    decoder = opened(tmp_path)
    tokens = generate(decoder, decoder.architecture.windows, IDS.tolist(), [], Sampling())
    expected = model.generate(IDS[None], max_length=65, do_sample=False)[0, len(IDS) :]
    assert list(islice(tokens, 100)) == expected.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("lora", [{}, {"targets": ["wte", "attn.c_proj"]}, {"token_ids": [7, 9]}])
def test_an_adapter_gives_the_same_logits_in_peft_merged_and_when_continued(tmp_path, lora):
    from peft import PeftModel

    from titanlite.cli import main

    model = reference_model("gpt2", tmp_path / "model")
    before = model(IDS[None]).logits[0]
    write_examples(tmp_path / "data.jsonl")
    trained(tmp_path, lora={"rank": 2, **lora})
    adapter = tmp_path / "run" / "adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["fan_in_fan_out"]
    assert main(["export", str(tmp_path / "run" / "job.toml"), "--merge"]) == 0

    ours = our_logits(opened(tmp_path, name="next", lora={"adapter": str(adapter)}))
    assert not torch.allclose(ours, before, atol=1e-2)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "export")
    for theirs in (PeftModel.from_pretrained(model, adapter), merged):
        torch.testing.assert_close(ours, theirs(IDS[None]).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"attn_pdrop": 0.1}, "no attention dropout"),
        ({"activation_function": "relu"}, "activation_function = 'relu'"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"n_head": 7}, "n_head = 7 must divide n_embd = 768"),
    ],
)
def test_what_would_be_approximated_is_refused(overrides, named):
    with pytest.raises(JobError, match=named):
        read_architecture({"model_type": "gpt2"}, overrides)
