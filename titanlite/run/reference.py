"""The reference of DPO and KTO: the log-probabilities of the model that the run started from.

No second model is held. Before training, the trainer's own model scores each example that the run
will use, once. The values are kept by a hash of the example, so they do not depend on the layout or
on the order of the data, and they are cached under the starting weights.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from titanlite.cache import built, digest, entry, is_intact
from titanlite.data.batch import Batch
from titanlite.errors import JobError, RunError
from titanlite.objectives.targets import Examples
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.setup import Setup
from titanlite.watch.console import progress

if TYPE_CHECKING:
    from titanlite.run.trainer import Trainer

SECONDS_BETWEEN_SAVES = 60
RECORD = np.dtype([("hash", "<u8"), ("log_prob", "<f4")])
_STARTS = ("lora.adapter", "checkpoint.initial_load_path")


class Reference:
    """Every rank holds the values of all ranks, as a later epoch gives it other examples."""

    def __init__(self) -> None:
        self.log_probs: dict[int, float] = {}

    def of(self, examples: Examples, policy_is_reference: bool) -> np.ndarray:
        """The value of `Examples.reference`."""
        if policy_is_reference:
            return np.full(len(examples.starts), np.nan)
        try:
            return np.array([self.log_probs[each] for each in _hashes(examples)])
        except KeyError:
            raise RunError(
                "The data has changed since the reference model scored it. Restore the data, and "
                "run the same command again to resume."
            ) from None

    def score(
        self, trainer: "Trainer", batch: Batch, before: Callable[[], None] = lambda: None
    ) -> dict[int, float]:
        """Score the examples of `batch` that have no value yet, and return all ranks' new values.

        `before` is called first if any rank has such an example.
        """
        examples, peers = trainer.examples(batch), trainer.device.peers
        hashes = _hashes(examples)
        missing = np.array([each not in self.log_probs for each in hashes], bool)
        if not peers.any(bool(missing.any())):
            return {}
        before()
        per_token = trainer.per_token(
            examples.only(missing), lambda head, targets: head.log_probs(targets.labels).log_probs
        )
        sums = examples.sums(per_token).astype(np.float32).tolist()
        mine = [(hashes[n], sums[n]) for n in np.flatnonzero(missing)]
        new = dict(chain.from_iterable(peers.gather(mine)))
        self.log_probs |= new
        return new


def score_reference(
    trainer: "Trainer", setup: Setup, saved: Saved | None, position: dict[str, Any] | None = None
) -> None:
    """Score the validation set and, if a `position` is given, the run's steps from there on.

    The trainer holds the weights of `saved`, before and after.
    """
    if not trainer.objective.uses_reference:
        return
    reference, peers = trainer.reference, trainer.device.peers
    folder = entry("reference", _starting_weights(setup, saved))
    # Rank 0 reads for all, because nodes that do not share a cache must still agree.
    reference.log_probs = dict(peers.gather(_read(folder) if peers.leads else [])[0])
    holds_start = saved is None

    def load_start() -> None:
        nonlocal holds_start
        if not holds_start:
            trainer.load(None)
            holds_start = True

    batches, count = _batches(trainer, setup, saved, position)
    unsaved: dict[int, float] = {}
    last_save = time.monotonic()
    with progress("Scoring the reference", count, "batches") as advance:
        for batch in _failing_together(batches, trainer):
            unsaved.update(reference.score(trainer, batch, load_start))
            advance(1)
            if peers.any(time.monotonic() - last_save > SECONDS_BETWEEN_SAVES):
                peers.on_leader(lambda: _write(folder, unsaved))
                unsaved.clear()
                last_save = time.monotonic()
    peers.on_leader(lambda: _write(folder, unsaved))
    if saved and holds_start:
        trainer.load(saved)


def _batches(
    trainer: "Trainer", setup: Setup, saved: Saved | None, position: dict[str, Any] | None
) -> tuple[Iterator[Batch], int]:
    corpus, job = setup.corpus, setup.job
    held_out = list(corpus.validation_batches(*trainer.share)) if job.validation.enable else []
    if position is None:
        return iter(held_out), len(held_out)
    done = saved.step if saved else 0
    skipped = int(trainer.policy_is_reference(done + 1))
    steps = job.training.steps - done
    training = islice(corpus.read_batches(*trainer.share, position), skipped, steps)
    return chain(held_out, training), len(held_out) + steps - skipped


def _failing_together(batches: Iterator[Batch], trainer: "Trainer") -> Iterator[Batch]:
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
    keys = ("base", "model.config.", "debug.seed", *_STARTS)
    if job.lora.adapter or job.checkpoint.initial_load_path:  # A new adapter changes nothing.
        keys += ("lora.",)
    return {key: value for key, value in identity.items() if key.startswith(keys)} | {
        "model": job.model.model_dump(exclude={"pretrained", "revision", "hf_assets_path"}),
        "float8": job.quantize.model_dump() if job.model.converters else None,
        "computed": [job.training.mixed_precision_param, setup.plan.work.hardware.kind],
    }


def _hashes(examples: Examples) -> list[int]:
    tokens = np.stack([examples.batch.input_ids.ravel(), examples.batch.labels.ravel()], axis=1)
    digests = (hashlib.sha256(tokens[place].tobytes()).digest() for place in examples.slices)
    return [int.from_bytes(each[:8], "little") for each in digests]


def _read(folder: Path) -> list[tuple[int, float]]:
    """Each save is a cache entry of its own. The values of a damaged one are scored again."""
    parts = filter(is_intact, sorted(p for p in folder.glob("[!.]*") if p.is_dir()))
    return [record for part in parts for record in np.fromfile(part / "values", RECORD).tolist()]


def _write(folder: Path, log_probs: dict[int, float]) -> None:
    if log_probs:
        records = np.array(list(log_probs.items()), RECORD)
        built(folder / digest(list(log_probs)), lambda draft: records.tofile(draft / "values"))
