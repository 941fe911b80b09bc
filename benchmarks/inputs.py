"""Writes the inputs of a workload's runs: `data.jsonl`, `held_out.jsonl` and `model/`."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from titanlite import hub
from titanlite.config.load import job_from
from titanlite.data.examples.encoder import Encoder
from titanlite.data.reading.rows import Row
from titanlite.data.reading.sources import training_sources
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.models.read_config import read_architecture

FIRST_PLAIN_TOKEN = 300  # Above the byte tokenizer's special tokens, which a peer might mask.


def write_rows(path: Path, rows: Iterable[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def random_tokens(path: Path, lengths: list[int], vocab_size: int) -> None:
    """Zipf's law gives the model something to learn, so that a broken step shows in the loss."""
    ranks = np.random.default_rng(0).zipf(1.1, sum(lengths))
    ids = FIRST_PLAIN_TOKEN + ranks % (vocab_size - FIRST_PLAIN_TOKEN)
    examples = np.split(ids, np.cumsum(lengths)[:-1])
    write_rows(path, ({"input_ids": example.tolist()} for example in examples))


def conversations(folder: Path, dolly: str, longest: int, trained: int, held_out: int = 0) -> None:
    """Write the first rows that fit `longest` tokens, in a form that every tool reads."""
    rows = _fitting(dolly, str(folder / "model"), longest)
    write_rows(folder / "held_out.jsonl", itertools.islice(rows, held_out))
    write_rows(folder / "data.jsonl", itertools.islice(rows, trained))


def _fitting(dolly: str, model: str, longest: int) -> Iterator[dict]:
    job = job_from({"model": {"pretrained": model}, "training": {"dataset": dolly}})
    (source,), tokenizer = training_sources(job), load_tokenizer(model)
    encoder = Encoder(source.format, tokenizer, tokenizer.vocab_size)
    for row in source.rows():
        question = "\n\n".join(filter(None, [row.values["instruction"], row.values["context"]]))
        values = {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": row.values["response"]}],
        }
        (example,) = encoder.encode([Row(values, row.where)])
        if len(example.input_ids) < longest:  # TRL keeps the newline after the last turn.
            yield values


def pretrained_model(folder: Path, name: str) -> None:
    """Link the model in as `model/`. It is downloaded here, so that no run's time includes that."""
    files = ["*config.json", "model.safetensors", "tokenizer.json", "special_tokens_map.json"]
    (folder / "model").symlink_to(hub.model_folder(name, None, files)[0])


def model_without_weights(folder: Path, config: dict, tokenizer: str) -> None:
    """`peers/random_weights.py` adds the weights, so that every tool starts from the same ones."""
    model, tokens = folder / "model", load_tokenizer(tokenizer)
    model.mkdir()
    tokens.save(model)
    vocabulary = {"vocab_size": max(config["vocab_size"], tokens.vocab_size)}
    config = read_architecture(config | vocabulary).to_config() | {"eos_token_id": tokens.eos_id}
    (model / "config.json").write_text(json.dumps(config))
