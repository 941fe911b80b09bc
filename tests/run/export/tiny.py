"""A tiny pretrained model and a job on it, run through the real commands in this process."""

import json
from pathlib import Path

import tomli_w
import torch

from titanlite import cli
from titanlite.config.load import load_job
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.train import train

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
EVERY_TARGET = ["embed_tokens", "q_proj", "k_proj", "o_proj", "down_proj", "lm_head"]


def save_base(folder="base", family="llama", dtype=torch.float32, seed=0, **config):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = load_tokenizer("bytes")
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    config = {**SHAPE, **ids, "vocab_size": tokenizer.vocab_size, "initializer_range": 0.1} | config
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save(Path(folder))


def write_job(**sections):
    """Writes job.toml and its data in the working folder."""
    rows = [{"q": f"{n} and {n % 7}?", "a": f"It is {n + n % 7}."} for n in range(24)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    document = {
        "job": {"dump_folder": "run", "device": "cpu"},
        "model": {} if "flavor" in sections.get("model", {}) else {"pretrained": "base"},
        "training": {"dataset": "rows.jsonl", "seq_len": 64, "global_batch_size": 4, "steps": 3},
        "data": {"prompt": "{{ q }}", "response": "{{ a }}"},
        "optimizer": {"lr": 0.01},
    }
    for name, keys in sections.items():
        document[name] = document.get(name, {}) | keys
    Path("job.toml").write_text(tomli_w.dumps(document))


def run(*overrides):
    return train(load_job("job.toml", overrides))


def command(name, *words):
    return cli.main([name, "job.toml", *words])
