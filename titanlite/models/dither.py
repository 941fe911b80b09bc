"""Letting a bfloat16 forward pass see updates that are smaller than bfloat16's resolution.

Pretrained weights sit exactly on bfloat16 values. At a fine-tuning rate most float32 masters stay
so close to where they started that their bfloat16 copies never change. The gradient then keeps
asking for an update that has already been made, and the masters overshoot.

So each master starts at a random place among the float32 values that round to its weight. The
first forward pass is unchanged. After that, of the weights that have moved a tenth of the gap to
the next value, a tenth round to it. That is stochastic rounding, at no cost in any step.
"""

import zlib

import numpy as np
import torch

from titanlite.models.shard import Shard

BLOCK_VALUES = 2**24
_DROPPED_BITS = 0xFFFF  # The bits of a float32 that bfloat16 lacks.


def dither(seed: int, name: str, shard: Shard) -> None:
    """Move the float32 values that bfloat16 holds exactly, by less than rounding would notice."""
    if not shard.local.numel():
        return
    # A weight's offset is the sum of a number for its row and one for its column. Any two offsets
    # are then independent, and no layout changes them.
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    shape, box = (*shard.shape, 1)[:2], (*shard.box, slice(None))[:2]
    rows, columns = (
        torch.from_numpy(generator.integers(_DROPPED_BITS, size=size, dtype=np.int32)[part])
        for size, part in zip(shape, box, strict=True)
    )
    rows, columns = rows.to(shard.local.device), columns.to(shard.local.device)
    values, height = shard.local.view(len(rows), -1), max(1, BLOCK_VALUES // len(columns))
    for block, block_rows in zip(values.split(height), rows.split(height), strict=True):
        offsets = (block_rows[:, None] + columns) % _DROPPED_BITS - _DROPPED_BITS // 2
        bits = block.view(torch.int32)
        bits += offsets * ((bits & _DROPPED_BITS == 0) & (block != 0))
