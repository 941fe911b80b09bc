"""Small data sets whose every token says which example it belongs to, and jobs that read them."""

import json
import random
from itertools import islice

import numpy as np

from titanlite.config.load import job_from
from titanlite.data.batch import PADDING
from titanlite.data.corpus import open_corpus
from titanlite.data.tokenizers.load import load_tokenizer

FIELDS = ("input_ids", "labels", "positions", "examples")


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def documents(count, longest=30, name="doc", seed=0):
    rng = random.Random(seed)
    return [{"text": f"{name}{n} " + "x" * rng.randrange(longest)} for n in range(count)]


def exchanges(lengths):
    return [{"prompt": f"q{n} ", "completion": "a" * length} for n, length in enumerate(lengths)]


def job_for(dataset=None, seq_len=64, training=(), **sections):
    training = {
        "seq_len": seq_len,
        **({"dataset": str(dataset)} if dataset else {}),
        **dict(training),
    }
    model = {"name": "llama3", "flavor": "debugmodel"}
    return job_from({"model": model, "training": training, **sections})


def corpus_for(*args, positions=None, **sections):
    tokenizer = load_tokenizer("bytes")
    return open_corpus(job_for(*args, **sections), tokenizer, tokenizer.vocab_size, positions)


def take(corpus, steps, size, rank=0, ranks=1, position=None):
    return list(islice(corpus.read_batches(size, rank, ranks, position), steps))


def global_batches(corpus, steps, size, ranks=1, position=None):
    """Each step's arrays over all ranks, and its position as a checkpoint would hold it."""
    result = []
    for parts in zip(
        *(take(corpus, steps, size, r, ranks, position) for r in range(ranks)), strict=True
    ):
        arrays = np.stack([np.concatenate([getattr(p, name) for p in parts]) for name in FIELDS])
        assert (arrays[3, size:] == PADDING).all()
        merged = {key: value for part in parts for key, value in part.position.items()}
        result.append((arrays[:, :size].tolist(), json.loads(json.dumps(merged))))
    return result


def pieces(batches):
    """The `input_ids`, `labels` and `positions` of every piece of an example, in order."""
    for batch in batches:
        for row, examples in enumerate(batch.examples):
            for n in range(examples.max() + 1):
                yield tuple(getattr(batch, f)[row, examples == n].tolist() for f in FIELDS[:3])


def texts(batches):
    tokenizer = load_tokenizer("bytes")
    marks = (tokenizer.bos_id, tokenizer.eos_id)
    return [tokenizer.decode([i for i in ids if i not in marks]) for ids, _, _ in pieces(batches)]
