"""Tokens that are new to the model, or that it was never trained on."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.run.export.test_write import assert_gives, opened, our_logits, read_json
from tests.run.export.tiny import command, run, save_base, write_job
from tests.run.test_against_transformers import assert_follows
from tests.tiny import (
    reference_model,
    tiny_job,
    trained,
    write_examples,
)
from titanlite.config.load import load_job
from titanlite.data.corpus import open_corpus
from titanlite.run.new_tokens import tokens_to_train
from titanlite.run.open_inputs import open_inputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LABELS = ["<billing>", "<sales>"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tests.run.export.test_write.IDS", torch.tensor([40, 258, 43, 259, 46]))


def write_routing_job(**sections):
    write_job(**sections)
    pairs = [
        (f"{word} {n}", label) for n in range(8) for word, label in zip("xy", LABELS, strict=True)
    ]
    Path("rows.jsonl").write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in pairs))


def extend_tokenizer(folder):
    tokenizer = AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(LABELS)
    tokenizer.save_pretrained(folder)


def found_tokens():
    inputs = open_inputs(load_job("job.toml"))
    corpus = open_corpus(inputs.job, inputs.tokenizer, inputs.architecture.vocab_size)
    return tokens_to_train(inputs, corpus)


@pytest.mark.parametrize("tied", [True, False])
def test_default_lora_learns_answer_tokens_that_transformers_added_to_the_base(tied):
    save_base(tie_word_embeddings=tied)
    model = opened("base")
    model.resize_token_embeddings(260)
    model.save_pretrained("base")
    extend_tokenizer("base")
    write_routing_job(lora={"rank": 8}, training={"steps": 40, "global_batch_size": 2})
    run()
    assert read_json("run/adapter/adapter_config.json")["trainable_token_indices"]
    model = PeftModel.from_pretrained(opened("base"), "run/adapter")
    prompts = AutoTokenizer.from_pretrained("run/adapter")(["x 1", "y 1"], return_tensors="pt")
    assert model(**prompts).logits[:, -1].argmax(1).tolist() == [258, 259]


@pytest.mark.parametrize(
    ("tied", "table"),
    [
        (True, None),
        (False, None),
        (True, "embed_tokens"),
        (False, "embed_tokens"),
        (False, "lm_head"),
    ],
)
def test_peft_the_merged_model_and_a_continued_run_have_the_added_tokens(tied, table):
    save_base(tie_word_embeddings=tied)
    lora = {"rank": 4, "targets": ["q_proj", *[table] * bool(table)]}
    write_routing_job(model={"add_tokens": LABELS}, lora=lora)
    run("--training.steps=2")
    run()
    logits = our_logits()
    assert not torch.allclose(logits[:, 258], logits[:, 259])
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("run/adapter"), logits)
    command("export", "--merge")
    assert_gives(opened(), logits)
    assert AutoTokenizer.from_pretrained("run/export").encode("<sales>")[1:] == [259]

    Path("run").rename("first")
    write_routing_job(lora={"adapter": "first/adapter"})
    torch.testing.assert_close(our_logits(), logits)


@pytest.mark.parametrize("tied", [True, False])
def test_a_run_continues_from_an_adapter_that_peft_trained_on_a_resized_base(tied):
    save_base(tie_word_embeddings=tied)
    model = opened("base")
    model.resize_token_embeddings(260, mean_resizing=False)
    ids = [258, 259] if tied else {"embed_tokens": [258, 259], "lm_head": [258, 259]}
    config = LoraConfig(target_modules=["q_proj"], trainable_token_indices=ids)
    theirs = get_peft_model(model, config)
    theirs.save_pretrained("theirs")
    extend_tokenizer("theirs")
    write_routing_job(lora={"adapter": "theirs"})
    assert_gives(theirs, our_logits())


@pytest.mark.parametrize("folder", ["base", "larger"])
def test_the_tables_grow_for_a_larger_tokenizer_and_start_at_the_mean(folder):
    save_base()
    extend_tokenizer(folder)
    write_routing_job(model={"hf_assets_path": folder}, optimizer={"lr": 0.0})
    run()
    expected = opened("base")
    expected.resize_token_embeddings(260)
    torch.testing.assert_close(opened().state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


def test_an_adapter_on_a_tied_head_alone_cannot_read_new_tokens(capsys):
    save_base(tie_word_embeddings=True)
    write_routing_job(model={"add_tokens": LABELS}, lora={"rank": 4, "targets": ["lm_head"]})
    assert command("train") == 2
    assert "Add embed_tokens to lora.targets" in capsys.readouterr().err


def test_a_larger_tokenizer_with_other_ids_is_refused(capsys):
    save_base()
    extend_tokenizer("other")
    file = Path("other/tokenizer.json")
    content = json.loads(file.read_text())
    content["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    file.write_text(json.dumps(content))
    write_routing_job(model={"hf_assets_path": "other"})
    assert command("train") == 2
    assert "model.add_tokens" in capsys.readouterr().err


def test_answer_tokens_with_random_vectors_are_found_and_plain_data_trains_none():
    save_base(vocab_size=260)
    extend_tokenizer("base")
    write_job(lora={"rank": 4})
    assert found_tokens() == []
    write_routing_job(lora={"rank": 4})
    assert found_tokens() == [258, 259]


def test_the_chat_tokens_that_a_real_base_model_never_saw_are_found():
    base, instruct = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    for model, expected in [(base, [1, 2]), (instruct, [])]:
        write_job(model={"pretrained": model}, lora={"rank": 4}, data={"chat_template": instruct})
        assert found_tokens() == expected


def test_a_run_that_started_without_token_updates_resumes_without_them(monkeypatch):
    save_base(vocab_size=260)
    extend_tokenizer("base")
    write_routing_job(lora={"rank": 4})
    with monkeypatch.context() as patch:
        patch.setattr("titanlite.run.new_tokens._custom_tokens", lambda *_: set())
        run()
    assert run("--training.steps=4") == 0
    assert all(".lora_" in key for key in load_file("run/adapter/adapter_model.safetensors"))

    words = ["--checkpoint.initial_load_path=run/checkpoint/step-4", "--job.dump_folder=next"]
    assert run(*words) == 0
    assert "trainable_token_indices" in read_json("next/adapter/adapter_config.json")


FEW, MANY = [3, 50, 100], list(range(30, 75))  # MANY has more tokens than the model is wide.


@pytest.mark.parametrize(("family", "ids"), [("qwen2", FEW), ("qwen3", FEW), ("qwen3", MANY)])
def test_token_updates_take_the_steps_that_peft_takes(tmp_path, family, ids, monkeypatch):
    for module in ("models.embedding", "run.export.write"):  # PEFT has no such factor.
        monkeypatch.setattr(f"titanlite.{module}.token_update_scale", lambda width: 1.0)
    model = reference_model(family, tmp_path / "model")
    rows = write_examples(tmp_path / "data.jsonl")
    lora = {"rank": 4, "targets": ["q_proj"], "token_ids": ids}
    trained(tmp_path, "start", lora=lora, optimizer={"lr": 0.0}, training={"steps": 1})
    start = PeftModel.from_pretrained(model, tmp_path / "start" / "adapter", is_trainable=True)
    lines = trained(tmp_path, lora=lora, optimizer={"weight_decay": 0.0})
    assert_follows(start, tiny_job(tmp_path), rows, lines, weight_decay=0.0)
