"""Rounding float32 weights to the export's type without losing what training changed.

A pretrained bfloat16 weight sits exactly on a bfloat16 value. If fine-tuning moves it by less than
half of the gap to the next one, rounding to the nearest puts it back, and the update is lost.
Stochastic rounding keeps it on average: a weight that moved a tenth of the gap goes to the next
value one time in ten.
"""

import math
import zlib

import torch
from torch import Tensor

from titanlite.errors import JobError

BLOCK_VALUES = 2**22
TOLERATED_LOSS = 0.02  # The share of a tensor's update that rounding to the nearest may lose.


def rounded(name: str, weight: Tensor, dtype: torch.dtype, trained_in: torch.dtype) -> Tensor:
    """Round to the nearest, or stochastically where that would lose the update.

    `trained_in` is the type in which training computed with this weight. In that type,
    the nearest values are the very weights that were trained and validated.
    The random numbers are seeded by `name`, so the same checkpoint always gives the same export.
    """
    extremes = torch.stack(weight.aminmax())
    if not extremes.to(dtype).isfinite().all():
        raise JobError(
            f"{name} reaches {extremes.abs().max():.3g}, which {dtype} cannot hold. Run "
            "`titanlite export` with --checkpoint.export_dtype bfloat16 or float32."
        )
    result = weight.to(dtype)
    if dtype in (weight.dtype, trained_in) or not _nearest_loses_update(weight, dtype):
        return result
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    blocks = (tensor.view(-1).split(BLOCK_VALUES) for tensor in (weight, result))
    for exact, nearest in zip(*blocks, strict=True):
        other, share = _other_neighbour(exact, nearest)
        chosen = torch.rand(len(exact), generator=generator) < share
        nearest.copy_(torch.where(chosen, other, nearest))
    return result


def _other_neighbour(exact: Tensor, nearest: Tensor) -> tuple[Tensor, Tensor]:
    """The narrow value on the far side of `exact`, and the share of the way to it: 0 to 0.5."""
    error = exact - nearest.float()
    other = nearest.nextafter(torch.where(error > 0, math.inf, -math.inf).to(nearest.dtype))
    return other, error / (other.float() - nearest.float())


def _nearest_loses_update(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the weights still cluster around the narrow type's values, where they started.

    Weights that moved far lie anywhere between two values, and the mean cosine below is 0. For
    normally distributed updates, twice that mean bounds the share that is lost.
    """
    sample = weight.view(-1)[:: -(-weight.numel() // BLOCK_VALUES)]
    _, share = _other_neighbour(sample, sample.to(dtype))
    share = share[share > 0]  # A weight that never moved, as of an unused token, loses nothing.
    if not len(share):
        return False
    clustering = (2 * math.pi * share).cos().mean().item()
    chance = 3 / math.sqrt(2 * len(share))  # Three standard errors of that mean.
    return clustering > TOLERATED_LOSS / 2 + chance
