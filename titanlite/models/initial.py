"""Random initial weights that do not depend on the device or the layout."""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from titanlite.models.shard import Shard
from titanlite.models.weight import Init

BLOCK_VALUES = 2**20


def draw(init: Init, seed: int, name: str, shard: Shard) -> None:
    """Fill a shard with its part of the named weight.

    The matrix is drawn in horizontal blocks, each seeded by the weight's name and the block's
    position. A rank therefore draws only the blocks that overlap its shard.
    """
    if init.kind == "constant":
        shard.local.fill_(init.value)
        return

    rows, columns = shard.box
    height, width = max(1, BLOCK_VALUES // shard.shape[1]), shard.shape[1]
    part = np.empty(shard.local.shape, np.float32)

    def draw_block(top: int) -> None:
        generator = np.random.default_rng([seed, zlib.crc32(name.encode()), top])
        start, stop = max(top, rows.start), min(top + height, rows.stop)
        block = _values(init, generator, (stop - top, width))
        part[start - rows.start : stop - rows.start] = block[start - top :, columns]

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(draw_block, range(rows.start // height * height, rows.stop, height)))
    shard.local.copy_(torch.from_numpy(part))


def _values(init: Init, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    if init.kind == "uniform":
        return (2 * generator.random(shape, np.float32) - 1) / math.sqrt(shape[1])
    return generator.standard_normal(shape, np.float32) * init.value
