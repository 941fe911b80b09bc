"""The collectives of tensor parallelism. The model calls these and knows nothing else of ranks.

Between attention, the MLP, the embedding and the loss, each rank holds its share of the tokens
(sequence parallelism). Inside them it holds every token and its share of the weights.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_functional = torch.ops._c10d_functional  # Unlike `dist`'s in-place calls, these compile.


class TensorParallel:
    """Uses `torch.distributed`. A back end with other collectives overrides `all_gather`,
    `reduce_scatter` and `sum_copies`."""

    def __init__(
        self, rank: int = 0, degree: int = 1, groups: dict[int, dist.ProcessGroup] | None = None
    ) -> None:
        """`groups` has, by size, the groups of neighbouring ranks that this rank is in."""
        self.rank, self.degree, self.groups = rank, degree, groups or {}
        self.group_name = self.groups[degree].group_name if degree in self.groups else ""

    def gather(self, x: Tensor) -> Tensor:
        """From this rank's tokens to all tokens, before a layer whose weights are split."""
        return x if self.degree == 1 else _Gather.apply(x, self)

    def scatter(self, x: Tensor) -> Tensor:
        """After such a layer: sum the ranks' partial results, and keep this rank's tokens."""
        return x if self.degree == 1 else _Scatter.apply(x, self)

    def own_tokens(self, x: Tensor) -> Tensor:
        """This rank's tokens of a tensor that every rank has computed in full.

        A slice would give each rank a graph of its own, which Trainium cannot run.
        """
        return x if self.degree == 1 else self.scatter(x / self.degree)

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's `x` along a new first dimension, without autograd."""
        return x[None] if self.degree == 1 else self.all_gather(x[None])

    def all_gather(self, x: Tensor) -> Tensor:
        parts = _functional.all_gather_into_tensor(x.contiguous(), self.degree, self.group_name)
        return _functional.wait_tensor(parts)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        x = _functional.reduce_scatter_tensor(x.contiguous(), "sum", self.degree, self.group_name)
        return _functional.wait_tensor(x)

    def sum_copies(self, x: Tensor, copies: int) -> Tensor:
        """The sum over the `copies` neighbouring ranks that hold the same part of a weight."""
        dist.all_reduce(x, group=self.groups[copies])
        return x


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: TensorParallel) -> Tensor:
        ctx.ranks = ranks
        return ranks.all_gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.reduce_scatter(grad), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: TensorParallel) -> Tensor:
        ctx.ranks = ranks
        return ranks.reduce_scatter(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.all_gather(grad), None
