"""Scores the reference of DPO and KTO before training, so that no second model is needed.

The trainer's own model, with the weights that the run started from, scores each example that the
run will use. The values are cached under those weights, and no example is scored twice.
"""

import time
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from titanlite.cache import entry
from titanlite.data.batch import Batch
from titanlite.errors import JobError, RunError
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.reference import LogProbs, add_to_cache, example_hashes, read_cached
from titanlite.run.setup import Setup
from titanlite.run.trainer import Trainer
from titanlite.watch.console import progress

SECONDS_BETWEEN_SAVES = 60
_STARTS = ("lora.adapter", "checkpoint.initial_load_path")


def score_reference(
    trainer: Trainer, setup: Setup, saved: Saved | None, position: dict[str, Any] | None = None
) -> None:
    """Score the validation set and, if a `position` is given, the run's steps from there on.

    The trainer holds the weights of `saved`, before and after.
    """
    if not trainer.objective.uses_reference:
        return
    peers = trainer.device.peers
    folder = entry("reference", _starting_weights(setup, saved))
    # Rank 0 reads for all, because nodes that do not share a cache must still agree.
    trainer.reference = dict(peers.gather(read_cached(folder) if peers.leads else [])[0])
    batches, count = _batches(trainer, setup, saved, position)
    unsaved: LogProbs = {}
    last_save = time.monotonic()
    with progress("Scoring the reference", count, "batches") as advance:
        for batch in _failing_together(batches, trainer):
            scored = score_batch(trainer, batch)
            if not np.isfinite(list(scored.values())).all():
                raise RunError(
                    "The model that this run starts from gives a log-probability that is not "
                    "finite, so it cannot be the reference. Check its weights."
                )
            unsaved.update(scored)
            advance(1)
            if peers.any(time.monotonic() - last_save > SECONDS_BETWEEN_SAVES):
                peers.on_leader(lambda: add_to_cache(folder, unsaved))
                unsaved.clear()
                last_save = time.monotonic()
    peers.on_leader(lambda: add_to_cache(folder, unsaved))
    if saved and trainer.holds_starting_weights:
        trainer.load(saved)


def score_batch(trainer: Trainer, batch: Batch) -> LogProbs:
    """Score the examples of `batch` that have no value yet, and return all ranks' new values."""
    examples, peers = trainer.examples(batch), trainer.device.peers
    hashes = example_hashes(examples)
    missing = np.array([each not in trainer.reference for each in hashes], bool)
    if not peers.any(bool(missing.any())):
        return {}
    if not trainer.holds_starting_weights:
        trainer.load(None)
    per_token = trainer.per_token(
        examples.only(missing), lambda head, targets: head.log_probs(targets.labels).log_probs
    )
    sums = examples.sums(per_token).astype(np.float32).tolist()
    mine = [(hashes[n], sums[n]) for n in np.flatnonzero(missing)]
    new = dict(chain.from_iterable(peers.gather(mine)))
    trainer.reference |= new
    return new


def _batches(
    trainer: Trainer, setup: Setup, saved: Saved | None, position: dict[str, Any] | None
) -> tuple[Iterator[Batch], int]:
    """The batches to score, and their number."""
    corpus, job = setup.corpus, setup.job
    held_out: Iterator[Batch] = iter(())
    count = 0
    # Validating the starting weights needs no values, unless training follows.
    if job.validation.enable and (saved or position is not None):
        held_out = corpus.validation_batches(*trainer.share)
        count = sum(1 for _ in corpus.validation_batches(*trainer.share))
    if position is None:
        return held_out, count
    done = saved.step if saved else 0
    skipped = int(trainer.policy_is_reference(done + 1))
    steps = job.training.steps - done
    training = islice(corpus.read_batches(*trainer.share, position), skipped, steps)
    return chain(held_out, training), count + steps - skipped


def _failing_together(batches: Iterator[Batch], trainer: Trainer) -> Iterator[Batch]:
    """A stream's bad row is read by one rank. The others must not wait for it in a collective."""
    while True:
        batch, fault = None, None
        try:
            batch = next(batches, None)
        except JobError as error:
            fault = error
        if fault := next(filter(None, trainer.device.peers.gather(fault)), None):
            raise fault
        if batch is None:
            return
        yield batch


def _starting_weights(setup: Setup, saved: Saved | None) -> dict[str, Any]:
    """Everything but the example that a reference value depends on."""
    job, stored = setup.job, saved.progress["identity"] if saved else {}
    identity = stored | setup.identity  # What the run started from may have been deleted since.
    if changed := [key for key in _STARTS if key in stored and identity[key] != stored[key]]:
        raise JobError(
            f"{changed[0]} is not the one that this run started from, which is its reference "
            "model. Name that one again."
        )
    keys: tuple[str, ...] = ("base", "model.config.", "debug.seed", *_STARTS)
    if job.lora.adapter or job.checkpoint.initial_load_path:  # A new adapter changes nothing.
        keys += ("lora.",)
    return {key: value for key, value in identity.items() if key.startswith(keys)} | {
        "model": job.model.model_dump(exclude={"pretrained", "revision", "hf_assets_path"}),
        "float8": job.quantize.model_dump() if job.model.converters else None,
        "computed": [job.training.mixed_precision_param, setup.plan.work.hardware.kind],
    }
