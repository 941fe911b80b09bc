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
DOLLY_TEXTS = ("instruction", "context", "response")
CATEGORY_GUIDE = """\
Name the category of the user's request. Answer with one of these names and nothing else.
brainstorming: wants ideas, as in "Suggest five names for a bakery."
classification: sorts things, as in "Is a tomato a fruit or a vegetable?"
closed_qa: asks about a text, as in "In this passage, who won?"
creative_writing: wants a story or poem, as in "Write a haiku about rain."
general_qa: wants advice, as in "Why do people keep cats?"
information_extraction: pulls out facts, as in "List the dates in this article."
open_qa: wants a fact, as in "What is the capital of Peru?"
summarization: shortens a text, as in "Sum up this report.\""""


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


def short_answers(folder: Path, dolly: str, trained: int, held_out: int, labels: bool) -> None:
    """Write Dolly's first short rows as chats. With `labels`, the answer is the row's category,
    after a system prompt that lists each category with an example."""
    rows = (row for row in _rows(dolly) if sum(map(len, map(row.get, DOLLY_TEXTS))) < 1500)
    chats = (_chat(_question(row), row["response"]) for row in rows)
    if labels:
        chats = (_chat(row["instruction"], row["category"], CATEGORY_GUIDE) for row in rows)
    write_rows(folder / "held_out.jsonl", itertools.islice(chats, held_out))
    write_rows(folder / "data.jsonl", itertools.islice(chats, trained))


def short_pairs(folder: Path, name: str, count: int) -> None:
    """Write the first short single-turn pairs of a file in LLaMA-Factory's format, in TRL's."""
    pairs = []
    for row in _rows(name):
        turns = [*row["conversations"], row["chosen"], row["rejected"]]
        if len(turns) == 3 and sum(len(turn["value"]) for turn in turns) < 3400:
            question, chosen, rejected = (turn["value"] for turn in turns)
            liked, disliked = _chat(question, chosen), _chat(question, rejected)
            answers = {"chosen": liked["completion"], "rejected": disliked["completion"]}
            pairs.append({"prompt": liked["prompt"], **answers})
    write_rows(folder / "data.jsonl", pairs[:count])


def _rows(name: str) -> Iterator[dict]:
    job = job_from({"model": {"flavor": "debugmodel"}, "training": {"dataset": name}})
    return (row.values for row in training_sources(job)[0].rows())


def _question(row: dict) -> str:
    return "\n\n".join(filter(None, [row["instruction"], row["context"]]))


def _chat(question: str, answer: str, system: str | None = None) -> dict:
    start = [{"role": "system", "content": system}] if system else []
    return {
        "prompt": [*start, {"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": answer}],
    }


def _fitting(dolly: str, model: str, longest: int) -> Iterator[dict]:
    job = job_from({"model": {"pretrained": model}, "training": {"dataset": dolly}})
    (source,), tokenizer = training_sources(job), load_tokenizer(model)
    encoder = Encoder(source.format, tokenizer, tokenizer.vocab_size)
    for row in source.rows():
        values = _chat(_question(row.values), row.values["response"])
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
