"""Download and tokenize everything that a job needs, so that it can then run offline.

    titanlite prepare job.toml

Run it on a machine with network access, such as a cluster's login node, before you submit the job.
For a streamed data set, it stores the tokens that the run's steps will read.
"""

import argparse
import logging
import math
import os

from titanlite.config.schema import Job

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=int,
        metavar="N",
        help="the number of ranks, which can set a stream's batch size (default: $NGPU)",
    )


def run(job: Job, args: argparse.Namespace) -> None:
    from titanlite.data.corpus import open_corpus
    from titanlite.launcher import rank_count
    from titanlite.planning.layouts import given_degrees
    from titanlite.planning.length import global_batch_size, length_keys
    from titanlite.run.open_inputs import open_inputs
    from titanlite.watch.summary import show_summary

    ranks = args.ranks or (rank_count(job) if os.environ.get("NGPU") else None)
    given = given_degrees(job.parallelism)
    tensor = given.pop("tensor_parallel_degree", 1)
    data_parallel = max(1, ranks // tensor) if ranks else math.prod(given.values())

    inputs = open_inputs(job)
    model = inputs.architecture
    corpus = open_corpus(inputs.job, inputs.tokenizer, model.vocab_size, model.learned_positions)
    batch_size = global_batch_size(inputs.job.training, data_parallel, corpus.sequences_per_epoch)
    length = length_keys(inputs.job, batch_size, corpus.sequences_per_epoch, corpus.steps_for)
    steps = length["training.steps"]
    guessed = not (ranks or job.training.global_batch_size) and job.training.local_batch_size
    if guessed and any(part.source.streaming for part in (*corpus.training, *corpus.validation)):
        log.warning(
            "Storing the stream for a global batch of %d sequences. If the job will run on more "
            "devices, its batch will be larger: give their number with --ranks.",
            batch_size,
        )
    corpus.store_streams(batch_size, steps)
    inputs.source.weight_files()
    show_summary({**corpus.summary(), "Steps": f"{steps:,}, at a global batch of {batch_size:,}"})
