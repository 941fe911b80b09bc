"""The reference of DPO and KTO: the log-probabilities of the model that the run started from.

They are kept by a hash of the example, so they depend neither on the layout nor on the data's
order. Every rank holds the values of all ranks, because a later epoch gives it other examples.
"""

import hashlib
from pathlib import Path

import numpy as np

from titanlite.cache import built, digest, is_intact
from titanlite.errors import RunError
from titanlite.objectives.targets import Examples

LogProbs = dict[int, float]
RECORD = np.dtype([("hash", "<u8"), ("log_prob", "<f4")])


def look_up(reference: LogProbs, examples: Examples) -> np.ndarray:
    try:
        return np.array([reference[each] for each in example_hashes(examples)])
    except KeyError:
        raise RunError(
            "The data has changed since the reference model scored it. Restore the data, and run "
            "the same command again to resume."
        ) from None


def example_hashes(examples: Examples) -> list[int]:
    tokens = np.stack([examples.batch.input_ids.ravel(), examples.batch.labels.ravel()], axis=1)
    digests = (hashlib.sha256(tokens[place].tobytes()).digest() for place in examples.slices)
    return [int.from_bytes(each[:8], "little") for each in digests]


def read_cached(folder: Path) -> list[tuple[int, float]]:
    """Each save is a cache entry of its own. The values of a damaged one are scored again."""
    parts = filter(is_intact, sorted(p for p in folder.glob("[!.]*") if p.is_dir()))
    return [record for part in parts for record in np.fromfile(part / "values", RECORD).tolist()]


def add_to_cache(folder: Path, log_probs: LogProbs) -> None:
    if log_probs:
        records = np.array(list(log_probs.items()), RECORD)
        built(folder / digest(list(log_probs)), lambda draft: records.tofile(draft / "values"))
