"""An embedding lookup whose backward pass touches only the rows that were looked up."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.kernels.matmul import gradient_sum


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]`. Autograd's own gradient would be as large as the table."""
    total = gradient_sum(table)
    return F.embedding(ids, table) if total is None else _Lookup.apply(table, ids, total)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, total: Tensor) -> Tensor:
        ctx.ids, ctx.total = ids, total
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.total.index_add_(0, ctx.ids, grad.to(ctx.total.dtype))
        return None, None, None
