"""Cutting a rank's rows into micro-batches on the device. Every shape is decided on the host."""

from collections.abc import Iterator

import numpy as np

from titanlite.backends.device import Device
from titanlite.data.batch import IGNORE, PADDING, Batch
from titanlite.models.decoder import MicroBatch


def micro_batches(
    batch: Batch, rows: int, windows: list[int | None], tp_degree: int, device: Device
) -> Iterator[tuple[MicroBatch, np.ndarray]]:
    """Each micro-batch, and for each of its labels the number of its example within it."""
    seq_len = batch.input_ids.shape[1]
    for start in range(0, len(batch.input_ids), rows):
        arrays = (batch.input_ids, batch.labels, batch.positions, batch.examples)
        tokens = np.stack([array[start : start + rows].ravel() for array in arrays])
        if device.fixed_shapes:
            length = rows * seq_len
        else:
            # One token stays even of empty rows, as the other ranks wait for this one's passes.
            tokens = tokens[:, tokens[3] != PADDING]
            length = _round_up(tokens.shape[1], tp_degree)
        input_ids, labels, positions, examples = _padded(tokens, length, seq_len)

        # The span is the same in all of the data, so the kernel never changes in mid-run.
        span = batch.span
        attentions = {
            window: device.attention(
                positions, window, None if window and span and window < span else span
            )
            for window in set(windows)
        }
        example_numbers = np.cumsum((np.diff(examples, prepend=PADDING) != 0) | (positions == 0))
        scored = None
        if device.scored_multiple:
            scored = np.flatnonzero(labels != IGNORE)
            extra = (0, _round_up(len(scored), device.scored_multiple) - len(scored))
            labels = np.pad(labels[scored], extra, constant_values=IGNORE)
            scored = np.pad(scored, extra)
            example_numbers = example_numbers[scored]
        micro_batch = MicroBatch(
            device.put(input_ids),
            device.put(positions),
            [attentions[window] for window in windows],
            None if scored is None else device.put(scored),
            device.put(labels),
        )
        yield micro_batch, example_numbers


def _round_up(count: int, multiple: int) -> int:
    return max(1, -(-count // multiple)) * multiple


def _padded(tokens: np.ndarray, length: int, seq_len: int) -> np.ndarray:
    padding = np.tile([[0], [IGNORE], [0], [PADDING]], length - tokens.shape[1])
    padding[2] = np.arange(padding.shape[1]) % seq_len
    return np.ascontiguousarray(np.concatenate([tokens, padding], axis=1))
