"""Causal attention within each example of a micro-batch.

Token `q` attends to token `k` when `k <= q < ends[k]` (see `data/prefixes.py`), and, with a window,
when their positions are less than the window apart. Each kind of attention is built once for a
micro-batch, and is then called by every block on `[tokens, heads, head size]` tensors.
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
    """For each token of examples that share nothing, the index of the earliest that it sees."""
    reach = positions if window is None else np.minimum(positions, window - 1)
    return np.arange(len(positions)) - reach


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Over `[sequences, tokens, heads, head size]`. It is causal unless a mask is given."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return out.transpose(1, 2)


class PerExample:
    """One SDPA call for each example. Short branches of a tree are joined into one call, a band.

    Its shapes follow the data, so it is for CPUs that do not compile.
    """

    BAND = 128  # Short branches are joined until a call has this many queries.

    def __init__(self, positions: np.ndarray, ends: np.ndarray, window: int | None) -> None:
        starts = [0]
        # A token that is not the child of the one before it starts a branch, or a new tree.
        for at in np.flatnonzero(np.diff(positions) != 1) + 1:
            if not (positions[at] and positions[starts[-1]]) or at - starts[-1] >= self.BAND:
                starts.append(int(at))
        self.query_counts = np.diff(starts, append=len(positions)).tolist()
        self.masks: list[Tensor | None] = []
        keys = []
        for start, count in zip(starts, self.query_counts, strict=True):
            queries = np.arange(start, start + count)
            ancestors = np.flatnonzero(ends[:start] > start) if positions[start] else queries[:0]
            keys.append(np.append(ancestors, queries))
            if not len(ancestors) and (window is None or count <= window):
                self.masks.append(None)
                continue
            visible = (keys[-1] <= queries[:, None]) & (queries[:, None] < ends[keys[-1]])
            if window:
                visible &= positions[queries, None] - positions[keys[-1]] < window
            self.masks.append(torch.from_numpy(visible))
        self.key_counts = [len(each) for each in keys]
        branches = self.key_counts != self.query_counts
        self.keys = torch.from_numpy(np.concatenate(keys)) if branches else None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.keys is not None:  # One gather for all bands, so that one scatter undoes it.
            k, v = k.index_select(0, self.keys), v.index_select(0, self.keys)
        keys, values = (t[None].split(self.key_counts, dim=1) for t in (k, v))
        bands = zip(q[None].split(self.query_counts, dim=1), keys, values, self.masks, strict=True)
        outs = [_sdpa(*band) for band in bands]
        return (torch.cat(outs, dim=1) if len(outs) > 1 else outs[0]).squeeze(0)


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

    def __init__(self, positions: Tensor, ends: Tensor, window: int | None) -> None:
        from torch.nn.attention.flex_attention import BlockMask

        tokens = len(positions)
        positions, ends = (F.pad(each, (0, -tokens % self.TILE)) for each in (positions, ends))
        tiles = torch.arange(len(ends) // self.TILE, device=ends.device)
        queries, keys = tiles[:, None], tiles[None, :]
        # A tile of keys is touched if any of them is still open where the queries start. It is
        # whole, and needs no mask, if all of them are still open where the queries end.
        first_end, last_end = ends.view(-1, self.TILE).aminmax(dim=1)
        touched = (keys <= queries) & (last_end > queries * self.TILE)
        whole = (keys < queries) & (first_end >= (queries + 1) * self.TILE)
        if window:
            nearest, farthest = _distances(positions.view(-1, self.TILE))
            touched &= (keys == queries) | (nearest < window)
            whole &= farthest < window

        def sees(_sequence: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            visible = (key <= query) & (query < ends[key])
            return visible & (positions[query] - positions[key] < window) if window else visible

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


def _distances(positions: Tensor) -> tuple[Tensor, Tensor]:
    """Bounds on how far apart in position a tile's queries and an earlier tile's keys are."""
    roots = (positions == 0).cumsum(1)
    # Only a tile's first tree can have keys in earlier tiles, and only its last tree can have
    # queries in later ones.
    reaching_back = positions.masked_fill(roots > 0, 2**40).amin(1)
    reaching_forward = positions.masked_fill(roots < roots[:, -1:], 0).amax(1)
    nearest = reaching_back[:, None] - reaching_forward
    return nearest, positions.amax(1)[:, None] - positions.amin(1)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """A boolean matrix as each row's count of true entries, and their columns first."""
    ones = tiles[None, None].int()
    return ones.sum(-1).int(), ones.argsort(dim=-1, descending=True, stable=True).int()


def _compiled_flex(*args: Any, **kwargs: Any) -> Tensor:
    """Uncompiled, flex attention would hold every score. Selective recomputation's dispatch mode
    would keep it from compiling, so that mode is switched off around it."""
    with _disable_current_modes():
        return _compile_flex()(*args, **kwargs)


@functools.cache
def _compile_flex() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=False)


class Masked:
    """An explicit mask over a band of queries at a time. One shape, on any device; no branches."""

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
