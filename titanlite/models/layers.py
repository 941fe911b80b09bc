"""The modules that hold parameters. Each holds this TP rank's part, as a plain tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.config.schema import Lora
from titanlite.kernels.float8 import Multiply, Quantized
from titanlite.kernels.projection import LowRank, project
from titanlite.parallel.roles import Parameter
from titanlite.parallel.tensor import TensorParallel


@dataclass(frozen=True)
class Scope:
    """What a module needs to make its parameters: the role table, and its own name in it."""

    table: dict[str, Parameter]
    tp: TensorParallel
    lora: Lora
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def parameter(self, name: str) -> nn.Parameter | None:
        if (role := self.table.get(self.prefix + name)) is None:
            return None
        _, shape = role.part(self.tp.rank, self.tp.degree)
        return nn.Parameter(torch.empty(shape, device="meta"), role.trainable)


class Norm(nn.Module):
    def __init__(self, scope: Scope, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = scope.parameter("weight"), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)


class Matrix(nn.Module):
    """A weight, with a bias and an adapter where the role table has them."""

    weight: Tensor
    bias: Tensor | None
    lora_A: Tensor | None
    lora_B: Tensor

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        for name in ("weight", "bias", "lora_A", "lora_B"):
            self.register_parameter(name, scope.parameter(name))
        self.scale = (scope.lora.alpha or 0) / (scope.lora.rank or 1)
        self.dropout = scope.lora.dropout or 0.0
        self.float8: Multiply | None = None
        self.quantized: Quantized | None = None

    @property
    def in_float8(self) -> bool:
        """A trained weight is validated as it is exported. A frozen one may be float8 alone."""
        return self.float8 is not None and (self.training or not self.weight.requires_grad)

    def plus_bias(self, x: Tensor) -> Tensor:
        return x if self.bias is None else x + self.bias


def low_ranks(x: Tensor, matrices: Sequence[Matrix]) -> list[LowRank | None]:
    """The adapters of matrices with one input: one matmul, and one dropout mask, for all."""
    downs = [matrix.lora_A for matrix in matrices if matrix.lora_A is not None]
    if not downs:
        return [None for _ in matrices]
    x = F.dropout(x, matrices[0].dropout, matrices[0].training)
    (low,) = project(x, [torch.cat(downs)], [None])
    lows = list((low * matrices[0].scale).chunk(len(downs), dim=1))
    return [None if matrix.lora_A is None else (lows.pop(0), matrix.lora_B) for matrix in matrices]


def multiply(x: Tensor, matrices: Sequence[Matrix]) -> tuple[Tensor, ...]:
    """`x` through each matrix and its adapter. Every projection's weight is reached here."""
    adapters = low_ranks(x, matrices)
    narrow = [matrix for matrix in matrices if matrix.in_float8]
    if not narrow:
        return project(x, [matrix.weight for matrix in matrices], adapters)

    assert narrow[0].float8 is not None
    weights = [matrix.weight if matrix.quantized is None else matrix.quantized for matrix in narrow]
    products = list(narrow[0].float8(x, weights))
    outputs = [products.pop(0) if m.in_float8 else x @ m.weight.T for m in matrices]
    # A float8 matmul cannot accumulate, so the compiler adds the adapter in the next kernel. Given
    # a plain `@`, it would copy the output for an addmm.
    return tuple(
        out if adapter is None else out + project(adapter[0], [adapter[1]], [None])[0]
        for out, adapter in zip(outputs, adapters, strict=True)
    )


def columns(x: Tensor, matrices: Sequence[Matrix], tp: TensorParallel) -> list[Tensor]:
    """Enter a TP region through matrices whose outputs are split over the ranks."""
    outputs = multiply(tp.gather(x), matrices)
    return [matrix.plus_bias(out) for matrix, out in zip(matrices, outputs, strict=True)]


def row(x: Tensor, matrix: Matrix, tp: TensorParallel) -> Tensor:
    """Leave a TP region through a matrix whose inputs are split over the ranks."""
    return matrix.plus_bias(tp.scatter(multiply(x, [matrix])[0]))
