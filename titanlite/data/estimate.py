"""Estimates the data's size from a sample, so that `plan` need not tokenize everything."""

from typing import NamedTuple

import numpy as np

from titanlite.config.schema import Job
from titanlite.data.examples.encoder import Encoder
from titanlite.data.mix import Mix
from titanlite.data.packing import packed_sequences
from titanlite.data.prefixes import Sharing, estimate_sharing
from titanlite.data.reading.rows import Row
from titanlite.data.reading.sources import Source, is_streamed, training_sources
from titanlite.data.task import encoder_for, with_objective
from titanlite.data.tokenizers.tokenizer import Tokenizer
from titanlite.data.tokens import Tokens, characters, chunks, flatten

SAMPLE_CHARACTERS = 2**21


class Estimate(NamedTuple):
    sequences: int | None = None
    """About how many sequences an epoch has, or None for a stream."""
    sharing: Sharing = Sharing()


def estimate_data(job: Job, tokenizer: Tokenizer | None, vocab_size: int) -> Estimate:
    streamed = [is_streamed(part.dataset, part) for part in job.data.mix]
    if any(streamed or [is_streamed(job.training.dataset, job.data)]):
        return Estimate()  # This is known without opening the set, which may need the network.
    sources, sizes, shares = training_sources(job), [], []
    job = with_objective(job, sources)
    for source in sources:
        tokens, factor = _sample(source, encoder_for(job, source.format, tokenizer, vocab_size))
        sequences = list(packed_sequences(tokens, job.training.seq_len, source.format))
        sizes.append(max(1, round(len(sequences) * factor)))
        shares.append(estimate_sharing(sequences, job.data.isolate_documents))
    weights = [source.weight for source in sources]
    mean = np.average(shares, axis=0, weights=weights).tolist()
    sharing = Sharing(*mean) if job.data.share_prefixes else Sharing()
    return Estimate(Mix(weights).sequences_to_see_all(sizes), sharing)


def _sample(source: Source, encoder: Encoder) -> tuple[Tokens, float]:
    """The tokens of the set's first rows, and how many times as large the whole set is."""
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
    return flatten(encoder.encode(sample)), source.size / read
