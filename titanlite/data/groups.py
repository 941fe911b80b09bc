"""Adds to a batch what the objectives need to know about its groups of examples."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from titanlite.data.batch import FIRST, IGNORE, PADDING, Batch
from titanlite.data.examples.task import Task
from titanlite.data.packing import PackedSequence
from titanlite.data.tokens import id_hasher


def with_groups(batch: Batch, sequences: Sequence[PackedSequence], task: Task) -> Batch:
    """`batch` holds `sequences`, and has labels only on their answers."""
    shape, labels = batch.input_ids.shape, batch.labels.copy()
    groups, roles = np.full(shape, PADDING, np.int64), np.full(shape, PADDING, np.int64)
    values, ids = np.zeros(shape, np.float32), np.zeros(shape, np.int64)
    for n, sequence in enumerate(sequences):
        assert sequence.groups is not None and sequence.roles is not None
        end = len(sequence.input_ids)
        groups[n, :end], roles[n, :end] = sequence.groups, sequence.roles
        values[n, :end] = sequence.values
        for start, stop in pairwise([*np.flatnonzero(sequence.positions == 0), end]):
            tokens, own_labels = batch.input_ids[n, start:stop], labels[n, start:stop]
            digest = id_hasher(tokens.tobytes() + own_labels.tobytes()).digest()
            ids[n, start:stop] = int.from_bytes(digest, "little", signed=True)
            if task.scores_last_token:
                own_labels[-1] = values[n, start] if task.kind == "classes" else 0
            elif task.objective == "orpo" and roles[n, start] == FIRST:
                last = np.flatnonzero(own_labels != IGNORE)[-1]
                own_labels[:last] = tokens[1 : last + 1]
    answers = (labels if task.scores_last_token else batch.labels) != IGNORE
    return replace(
        batch, labels=labels, groups=groups, roles=roles, values=values, ids=ids, answers=answers
    )
