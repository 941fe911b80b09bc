"""Random initial weights that do not depend on the device or the layout."""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from titanlite.models.architecture import Architecture
from titanlite.parallel.roles import EMBEDDING
from titanlite.parallel.shard import Shard

BLOCK_VALUES = 2**20


def draw(model: Architecture, seed: int, name: str, shard: Shard) -> None:
    """Fill a shard with its part of the named weight.

    The matrix is drawn in horizontal blocks, each seeded by the weight's name and the block's
    position. A rank therefore draws only the blocks that overlap its shard.
    """
    # One half of an adapter starts at zero, so that it changes nothing. PEFT picks the same half.
    zero = "lora_A" if name.startswith(EMBEDDING) else "lora_B"
    if len(shard.shape) == 1 or name.endswith(zero):
        shard.local.fill_(1.0 if name.endswith("norm.weight") else 0.0)
        return

    rows, columns = shard.box
    height, width = max(1, BLOCK_VALUES // shard.shape[1]), shard.shape[1]
    part = np.empty(shard.local.shape, np.float32)

    def draw_block(top: int) -> None:
        generator = np.random.default_rng([seed, zlib.crc32(name.encode()), top])
        start, stop = max(top, rows.start), min(top + height, rows.stop)
        block = _values(model, name, generator, (stop - top, width))
        part[start - rows.start : stop - rows.start] = block[start - top :, columns]

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(draw_block, range(rows.start // height * height, rows.stop, height)))
    shard.local.copy_(torch.from_numpy(part))


def _values(
    model: Architecture, name: str, generator: np.random.Generator, shape: tuple[int, int]
) -> np.ndarray:
    if name.endswith("lora_A"):
        return (2 * generator.random(shape, np.float32) - 1) / math.sqrt(shape[1])
    std = 1.0 if name.endswith("lora_B") else model.initializer_range
    if name.endswith(("o_proj.weight", "down_proj.weight")):
        std /= math.sqrt(2 * model.num_hidden_layers)  # They all add to the residual stream.
    return generator.standard_normal(shape, np.float32) * std
