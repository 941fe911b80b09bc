"""Cuts a rank's share of a batch into micro-batches. Every shape is decided on the host."""

from typing import NamedTuple

import numpy as np

from titanlite.backends.device import Device
from titanlite.config.resolved import Training
from titanlite.data import prefixes
from titanlite.data.batch import IGNORE, Batch
from titanlite.data.prefixes import Layout
from titanlite.models.decoder import MicroBatch
from titanlite.parallel.mesh import Mesh

_NONE = np.zeros(0, np.int64)
EMPTY = Layout(_NONE, _NONE, _NONE, _NONE, _NONE, np.zeros(0, bool))
# If more than this share of the tokens is scored, the last block computes all of them.
MOSTLY_SCORED = 0.9


class OnDevice(NamedTuple):
    micro_batch: MicroBatch
    origins: np.ndarray
    """For each of its labels, the index in the flattened arrays of the `Batch`; -1 for none."""


class MicroBatcher:
    def __init__(
        self,
        training: Training,
        share_prefixes: bool,
        windows: list[int | None],
        mesh: Mesh,
        device: Device,
    ) -> None:
        self.size, self.seq_len = training.local_batch_size, training.seq_len
        self.shares = share_prefixes and device.attends_to_trees
        self.windows, self.mesh, self.device = windows, mesh, device

    def lay_out(self, batch: Batch) -> list[Layout]:
        """Cut this rank's sequences into micro-batches, sharing prefixes where that saves work."""
        fixed = self.device.fixed_shapes
        layouts = prefixes.packed(batch, self.size, keep_padding=fixed)
        if not self.shares:
            return layouts
        layouts = [layout for layout in layouts if layout.real.any()]
        # If all examples have one length, a GPU uses causal attention, which cannot follow a tree.
        if not (fixed and batch.span):
            trees = prefixes.shared(batch, self.size * self.seq_len)
            # With fixed shapes, sharing saves time only if it leaves fewer micro-batches.
            if trees and (not fixed or len(trees) < len(layouts)):
                layouts = trees
        count = max(1, len(layouts))
        if self.mesh.shards > 1:  # FSDP2's ranks gather the weights together, in every pass.
            count = self.device.peers.most(count)
        return layouts + [EMPTY] * (count - len(layouts))

    def to_device(self, layout: Layout, batch: Batch) -> OnDevice:
        device, tokens = self.device, len(layout.input_ids)
        length = self.size * self.seq_len
        if not device.fixed_shapes:
            length = _round_up(tokens, self.mesh.tp.degree)
        # The padding attends only to itself, at most a sequence at a time.
        padding = np.arange(length - tokens) % self.seq_len
        input_ids = np.append(layout.input_ids, np.zeros_like(padding))
        positions = np.append(layout.positions, padding)
        ends = np.append(layout.ends, tokens + prefixes.packed_ends(padding))

        scored: np.ndarray | None = None
        if device.scored_multiple:
            extra = 0, _round_up(len(layout.scored), device.scored_multiple) - len(layout.scored)
            scored = np.pad(layout.scored, extra)
            origins = np.pad(layout.origins, extra, constant_values=-1)
        else:
            origins = np.full(length, -1)
            origins[layout.scored] = layout.origins
        labels = np.where(origins < 0, IGNORE, batch.labels.ravel()[origins])

        # The span is the same in all of the data, so the kernel never changes in mid-run.
        attentions = {
            window: device.attention(positions, ends, window, _span_within(batch.span, window))
            for window in set(self.windows)
        }
        # A compiled block takes one shape, and under TP a rank has only its share of the tokens.
        free_shapes = not device.fixed_shapes and self.mesh.tp.degree == 1
        micro_batch = MicroBatch(
            device.put(input_ids),
            device.put(positions),
            [attentions[window] for window in self.windows],
            None if scored is None else device.put(scored),
            device.put(labels),
            last_block_scored_only=free_shapes and len(labels) < MOSTLY_SCORED * length,
        )
        return OnDevice(micro_batch, origins)


def _span_within(span: int | None, window: int | None) -> int | None:
    return None if span and window and window < span else span


def _round_up(count: int, multiple: int) -> int:
    return max(1, -(-count // multiple)) * multiple
