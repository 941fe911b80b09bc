import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.run.export.test_write import IDS, assert_gives, opened, our_logits
from tests.run.export.tiny import EVERY_TARGET, command, run, save_base, write_job
from titanlite.config.schema import Model
from titanlite.models.peft import WEIGHTS, load_adapter
from titanlite.models.shard import Shard
from titanlite.models.source import open_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def peft_model(tied=False, **settings):
    save_base(tie_word_embeddings=tied)
    write_job(lora={"adapter": "theirs"})
    settings = {"r": 4, "init_lora_weights": False, "target_modules": ["q_proj"]} | settings
    return get_peft_model(opened("base"), LoraConfig(**settings)).eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": EVERY_TARGET},
        {"target_modules": ["embed_tokens", "v_proj"], "tied": True},
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["q_proj", "up_proj", "qkv_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*0.*q_proj|.*1.*down_proj"},
        {"target_modules": "all-linear", "exclude_modules": ["layers.0.mlp.up_proj"]},
        {"trainable_token_indices": [43, 40]},
        {"trainable_token_indices": [43, 40], "tied": True},
        {"trainable_token_indices": {"embed_tokens": [43], "lm_head": [7, 5]}},
    ],
)
def test_a_run_goes_on_from_a_peft_adapter(settings):
    theirs = peft_model(**settings)
    for name, weight in theirs.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * ("tokens_delta" in name)
    theirs.save_pretrained("theirs")
    logits = theirs(IDS[None]).logits[0]
    torch.testing.assert_close(our_logits(), logits, atol=2e-4, rtol=1e-4)
    assert run("--optimizer.lr=0") == 0
    assert_gives(PeftModel.from_pretrained(opened("base"), "run/adapter"), logits)


def test_targets_that_are_not_the_adapters_are_refused(capsys):
    peft_model().save_pretrained("theirs")
    assert command("train", "--lora.targets", '["q_proj", "v_proj"]') == 2
    assert "it lacks base_model.model.model.layers.0.self_attn.v_proj" in capsys.readouterr().err


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_an_adapters_own_chat_template_is_trained_and_exported(with_tokenizer):
    peft_model().save_pretrained("theirs")
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    Path("base/chat_template.jinja").write_text(template.replace("[", "("))
    if with_tokenizer:
        AutoTokenizer.from_pretrained("base").save_pretrained("theirs")
    Path("theirs/chat_template.jinja").write_text(template)
    assert run() == 0
    assert AutoTokenizer.from_pretrained("run/adapter").chat_template == template


def test_an_adapter_records_its_config_overrides_and_a_run_that_continues_uses_them():
    save_base()
    rope = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    write_job(model={"config": rope}, lora={"rank": 4})
    run()
    logits = our_logits()
    base = AutoModelForCausalLM.from_pretrained(
        "base", config=AutoConfig.from_pretrained("run/adapter")
    )
    assert_gives(PeftModel.from_pretrained(base, "run/adapter"), logits)

    Path("run").rename("first")
    write_job(lora={"adapter": "first/adapter"})
    torch.testing.assert_close(our_logits(), logits)


def test_a_rank_reads_its_own_box_of_an_adapter():
    theirs = peft_model(target_modules=["layers.0.self_attn.q_proj"])
    theirs.save_pretrained("theirs")
    name = "model.layers.0.self_attn.q_proj"
    a, b = Shard(torch.zeros(0, 32), (4, 32), (4, 0)), Shard(torch.zeros(8, 2), (32, 4), (16, 1))
    load_adapter(
        "theirs",
        open_model(Model(pretrained="base")).architecture,
        {f"{name}.lora_A": a, f"{name}.lora_B": b},
    )
    assert torch.equal(
        b.local, theirs.get_submodule(f"base_model.model.{name}").lora_B.default.weight[16:24, 1:3]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"modules_to_save": ["input_layernorm"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name_before_data_or_weights_are_read(
    settings, message, capsys
):
    theirs = peft_model(**settings)
    for weight in theirs.parameters():
        weight.data += weight.requires_grad
    theirs.save_pretrained("theirs")
    Path("rows.jsonl").unlink()
    Path("base/model.safetensors").unlink()
    assert command("train") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("resized", [False, True])
def test_an_adapter_that_changed_the_embedding_is_refused(resized, capsys):
    theirs = peft_model()
    if resized:
        theirs.resize_token_embeddings(400, mean_resizing=False)
    theirs.get_input_embeddings().weight.data[5] += 1
    theirs.save_pretrained("theirs", save_embedding_layers=True)
    assert command("train") == 2
    assert ("[400, 32]" if resized else "embed_tokens.weight differs") in capsys.readouterr().err


def test_a_target_that_matches_no_module_stops_the_job_before_its_data(capsys):
    save_base()
    write_job(lora={"rank": 4, "targets": ["q_proj", "query"]})
    Path("rows.jsonl").unlink()
    assert command("train") == 2
    assert "'query', which matches no module" in capsys.readouterr().err


def test_only_whole_safetensors_are_read(capsys):
    peft_model().save_pretrained("theirs", safe_serialization=False)
    assert command("train") == 2
    assert "Only safetensors" in capsys.readouterr().err
    Path("theirs", WEIGHTS).write_text(json.dumps("not tensors"))
    assert command("train") == 2
    assert "is damaged" in capsys.readouterr().err
