"""Tiny pretrained models, written by Transformers, and jobs that train them in this process."""

import json
import random
from pathlib import Path

import torch

from titanlite.config.load import job_from
from titanlite.train import train

SHAPE = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}


def _scaled(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **fields}}


CONTEXT = {"original_max_position_embeddings": 16}
FAMILIES = {
    "llama2": {"model_type": "llama", "num_key_value_heads": 4, **_scaled("linear")},
    "llama3": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        **_scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **CONTEXT),
    },
    "llama-biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 1,
        **_scaled("yarn", **CONTEXT),
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 9},
    "gpt2": {
        "model_type": "gpt2",
        "n_inner": 48,
        **dict.fromkeys(["embd_pdrop", "resid_pdrop", "attn_pdrop"], 0.0),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], 100),
    },
}


def reference_model(family, folder=None, **fields):
    """A Transformers model. Every weight gets noise, since a 0 or a 1 could hide a mistake."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPE | FAMILIES[family] | fields)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    if folder:
        model.save_pretrained(folder)
    return model


def write_examples(path, count=24, longest=40, seed=0):
    """Rows of `input_ids` of uneven lengths, of which only the later tokens are trained."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        ids = [draw.randrange(SHAPE["vocab_size"]) for _ in range(draw.randint(3, longest))]
        skipped = draw.randrange(1, len(ids))
        rows.append({"input_ids": ids, "labels": [-100] * skipped + ids[skipped:]})
    return write_rows(path, rows)


def related_examples(count, longest, seed):
    """Rows that mostly start as an earlier one does. Some repeat one, or are a prefix of one."""
    draw, rows, earlier = random.Random(seed), [], []
    for _ in range(count):
        ids = earlier[: draw.choice([0, len(earlier), *draw.choices(range(longest), k=4)])]
        more = 0 if len(ids) > 2 and draw.random() < 0.25 else draw.randint(3, longest // 2)
        ids = [*ids, *draw.choices(range(SHAPE["vocab_size"]), k=more)][:longest]
        skipped = draw.randrange(1, len(ids))
        rows.append({"input_ids": ids, "labels": [-100] * skipped + ids[skipped:]})
        earlier = draw.choice(rows[:3])["input_ids"]
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def tiny_document(folder, name="run", **sections):
    """A job over `folder / "model"` and `folder / "data.jsonl"`, with `sections` overriding it."""
    document = {
        "job": {"dump_folder": str(folder / name), "device": "cpu"},
        "model": {"pretrained": str(folder / "model")},
        "training": {
            "dataset": str(folder / "data.jsonl"),
            "seq_len": 48,
            "global_batch_size": 4,
            "steps": 3,
        },
        "optimizer": {"lr": 1e-2, "weight_decay": 0.1, "eps": 1e-6},
        "checkpoint": {"export_dtype": "float32"},
    }
    merged = {name: document.get(name, {}) | sections.get(name, {}) for name in document | sections}
    return {name: {k: v for k, v in keys.items() if v is not None} for name, keys in merged.items()}


def tiny_job(folder, name="run", **sections):
    return job_from(tiny_document(folder, name, **sections))


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def trained(folder, name="run", **sections):
    """Run the job to its end, and return the lines of its metrics.jsonl."""
    assert train(tiny_job(folder, name, **sections)) == 0
    return metrics(folder / name)


def curves(lines):
    keys = ("loss", "grad_norm", "validation_loss")
    return [line[key] for line in lines for key in keys if key in line]
