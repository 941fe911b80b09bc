"""Estimating an epoch's sequences from a sample, so that `plan` need not tokenize everything."""

import numpy as np

from titanlite.config.schema import Job
from titanlite.data.examples.encoder import Encoder
from titanlite.data.mix import Mix
from titanlite.data.packing import pack_window
from titanlite.data.reading.rows import Row
from titanlite.data.reading.sources import Source, is_streamed, training_sources
from titanlite.data.tokenizers.tokenizer import Tokenizer
from titanlite.data.tokens import characters, chunks, flatten

SAMPLE_CHARACTERS = 2**21


def estimate_sequences(job: Job, tokenizer: Tokenizer | None, vocab_size: int) -> int | None:
    """About how many sequences an epoch has, or None for a stream."""
    streamed = [is_streamed(part.dataset, part) for part in job.data.mix]
    if any(streamed or [is_streamed(job.training.dataset, job.data)]):
        return None  # This is known without opening the set, which may need the network.
    sources = training_sources(job)
    sizes = [
        estimated_sequences(
            source, Encoder(source.format, tokenizer, vocab_size), job.training.seq_len
        )
        for source in sources
    ]
    return Mix([source.weight for source in sources]).sequences_to_see_all(sizes)


def estimated_sequences(source: Source, encoder: Encoder, seq_len: int) -> int:
    sample, read, size = [], 0.0, 0
    for chunk in chunks(source, SAMPLE_CHARACTERS // 8):
        sample += chunk.rows
        read, size = chunk.read, size + chunk.characters
        if size >= SAMPLE_CHARACTERS:
            break
    else:
        read = source.size
    if not sample:
        raise source.no_rows()
    if size > 2 * SAMPLE_CHARACTERS:  # Tokenize only the start of a huge document.
        values, where = sample[-1]
        cut = {k: v[:SAMPLE_CHARACTERS] if isinstance(v, str) else v for k, v in values.items()}
        sample[-1] = Row(cut, where)
        read *= sum(map(characters, sample)) / size
    _, sequences = pack_window(
        flatten(encoder.encode(sample)), seq_len, source.format, np.random.default_rng(0)
    )
    return max(1, round(len(sequences) * source.size / read))
