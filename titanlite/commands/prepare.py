"""Fetch and tokenize all that the job needs, so that it then runs with no network."""

import argparse
import logging
import os

from titanlite.config.schema import Job

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=int,
        metavar="N",
        help="the run's processes, where a stream's batch size depends on them (default: $NGPU)",
    )


def run(job: Job, args: argparse.Namespace) -> None:
    from titanlite.assemble import open_inputs
    from titanlite.data.corpus import open_corpus
    from titanlite.launcher import rank_count
    from titanlite.planning.length import with_length
    from titanlite.watch.summary import show_summary

    ranks = args.ranks or (rank_count(job) if os.environ.get("NGPU") else None)
    layout = job.parallelism
    data_parallel = (layout.data_parallel_replicate_degree or 1) * (
        layout.data_parallel_shard_degree or 1
    )
    if ranks:
        data_parallel = max(1, ranks // (layout.tensor_parallel_degree or 1))

    inputs = open_inputs(job)
    corpus = open_corpus(inputs.job, inputs.tokenizer, inputs.architecture.vocab_size)
    length = with_length(inputs.job, data_parallel, corpus.rows_per_epoch, corpus.steps_for)
    rows, steps = length.training.global_batch_size, length.training.steps
    assert rows and steps
    guessed = not (ranks or job.training.global_batch_size) and job.training.local_batch_size
    if guessed and any(part.source.streaming for part in (*corpus.training, *corpus.validation)):
        log.warning("Storing steps of %d rows. For a run on more devices, give --ranks.", rows)
    corpus.store_streams(rows, steps)
    inputs.source.weight_files()
    show_summary({**corpus.summary(), "Steps": f"{steps:,}, at a global batch of {rows:,}"})
