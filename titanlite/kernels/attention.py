"""Causal attention within each example of a packed micro-batch.

Each kind is built once per micro-batch from its positions, which restart at every example, and is
then called by every block on `[tokens, heads, head size]` tensors.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def first_visible(positions: np.ndarray, window: int | None) -> np.ndarray:
    """For each token, the index of the earliest token that it sees. It never decreases."""
    reach = positions if window is None else np.minimum(positions, window - 1)
    return np.arange(len(positions)) - reach


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Over `[rows, tokens, heads, head size]`; causal unless a mask says what each token sees."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return out.transpose(1, 2)


class PerExample:
    """One call for each example. Its shapes follow the data, so it is for eager CPUs."""

    def __init__(self, positions: np.ndarray, window: int | None) -> None:
        self.lengths = np.diff(np.flatnonzero(positions == 0), append=len(positions)).tolist()
        self.window = window

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        examples = zip(*(t[None].split(self.lengths, dim=1) for t in (q, k, v)), strict=True)
        outs = [_sdpa(q, k, v, self._mask(q.shape[1])) for q, k, v in examples]
        return (torch.cat(outs, dim=1) if len(outs) > 1 else outs[0]).squeeze(0)

    def _mask(self, length: int) -> Tensor | None:
        if self.window is None or length <= self.window:
            return None
        return torch.ones(length, length, dtype=torch.bool).tril().triu(1 - self.window)


class EqualLengths:
    """Plain causal attention, in the vendor's fastest kernel, for examples of one length."""

    KERNELS = (
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    )

    def __init__(self, seq_len: int) -> None:
        self.seq_len = seq_len

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t.unflatten(0, (-1, self.seq_len)) for t in (q, k, v))
        with sdpa_kernel(list(self.KERNELS), set_priority=True):
            return _sdpa(q, k, v).flatten(0, 1)


class Flex:
    """Flex attention, which skips the tiles that lie between examples. One shape, for GPUs."""

    TILE = 128
    # In float32, the default tiles need more shared memory than a T4 or a GeForce card has.
    FLOAT32_OPTIONS: ClassVar = {"BLOCK_M": 32, "BLOCK_N": 16, "num_stages": 1}

    def __init__(self, first: Tensor) -> None:
        from torch.nn.attention.flex_attention import BlockMask

        tokens = len(first)
        first = torch.cat([first, first[-1:].expand(-tokens % self.TILE)])
        by_tile = first.view(-1, self.TILE)
        tiles = torch.arange(len(by_tile), device=first.device)
        rows, columns = tiles[:, None], tiles[None, :]
        # Because `first` never decreases, a tile's first and last query bound what the rest see.
        touched = (columns >= by_tile[:, :1] // self.TILE) & (columns <= rows)
        whole = (columns * self.TILE >= by_tile[:, -1:]) & (columns < rows)

        def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (key >= first[query])

        self.mask = BlockMask.from_kv_blocks(
            *_listed(touched & ~whole),
            *_listed(whole),
            BLOCK_SIZE=self.TILE,
            mask_mod=sees,
            seq_lengths=(tokens, tokens),
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from torch.nn.attention.flex_attention import flex_attention

        attend: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex
        q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
        options = self.FLOAT32_OPTIONS if q.dtype == torch.float32 else None
        out = attend(q, k, v, block_mask=self.mask, enable_gqa=True, kernel_options=options)
        return out.squeeze(0).transpose(0, 1)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """A boolean matrix as each row's count of true entries, and their columns first."""
    ones = tiles[None, None].int()
    return ones.sum(-1).int(), ones.argsort(dim=-1, descending=True, stable=True).int()


def _compiled_flex(*args: Any, **kwargs: Any) -> Tensor:
    """Uncompiled it would hold every score, as it is under selective recomputation's mode."""
    with _disable_current_modes():
        return _compile_flex()(*args, **kwargs)


@functools.cache
def _compile_flex() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=False)


class Masked:
    """An explicit mask over a band of queries at a time. One shape, on any device."""

    BAND = 512
    kernel: Callable[..., Tensor] = staticmethod(_sdpa)

    def __init__(self, first: Tensor, seq_len: int) -> None:
        self.first = first.view(-1, seq_len) % seq_len

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t.unflatten(0, self.first.shape) for t in (q, k, v))
        bands = []
        for start in range(0, q.shape[1], self.BAND):
            stop = start + self.BAND
            bands.append(
                self.band(q[:, start:stop], k[:, :stop], v[:, :stop], self.first[:, start:stop])
            )
        return torch.cat(bands, dim=1).flatten(0, 1)

    def band(self, q: Tensor, k: Tensor, v: Tensor, first: Tensor) -> Tensor:
        """The queries are the last of the keys' tokens."""
        keys = torch.arange(k.shape[1], device=q.device)
        mask = (keys <= keys[-q.shape[1] :, None]) & (keys >= first[:, None, :, None])
        return self.kernel(q, k, v, mask)
