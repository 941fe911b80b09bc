"""The modules that hold parameters. Each holds this TP rank's part, as a plain tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.config.schema import Lora
from titanlite.kernels.float8 import Formats, Quantized
from titanlite.kernels.projection import Map, project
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
        self.float8: Formats | None = None
        self.quantized: Quantized | None = None

    @property
    def formats(self) -> Formats | None:
        """The float8 formats to multiply in. A trained weight is validated as it is exported,
        without them. A frozen weight may exist only in float8."""
        return self.float8 if self.training or not self.weight.requires_grad else None

    def after_dropout(self, x: Tensor) -> Tensor | None:
        """The adapter's input, if it is not `x` itself."""
        return F.dropout(x, self.dropout) if self.dropout and self.training else None

    def plus_bias(self, x: Tensor) -> Tensor:
        return x if self.bias is None else x + self.bias


def low_ranks(x: Tensor, matrices: Sequence[Matrix]) -> list[tuple[Tensor, Tensor] | None]:
    """Each adapter's output as two factors, `scale * x @ A.T` and B, for the head's kernel."""
    dropped = matrices[0].after_dropout(x)
    x = x if dropped is None else dropped
    return [
        None if m.lora_A is None else (project(x, [Map(m.lora_A)])[0] * m.scale, m.lora_B)
        for m in matrices
    ]


def multiply(x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
    """`x` through each matrix and its adapter. Every projection's weight is reached here."""
    first = matrices[0]
    if any((matrix.formats is None) != (first.formats is None) for matrix in matrices):
        return [multiply(x, [matrix])[0] for matrix in matrices]  # Only some are in float8.
    maps = [Map(m.weight, m.lora_A, m.lora_B, m.quantized) for m in matrices]
    adapted = any(matrix.lora_A is not None for matrix in matrices)
    dropped = first.after_dropout(x) if adapted else None  # They share one dropout mask.
    return list(project(x, maps, first.scale, dropped, first.formats))


def columns(x: Tensor, matrices: Sequence[Matrix], tp: TensorParallel) -> list[Tensor]:
    """Enter a TP region through matrices whose outputs are split over the ranks."""
    outputs = multiply(tp.gather(x), matrices)
    return [matrix.plus_bias(out) for matrix, out in zip(matrices, outputs, strict=True)]


def row(x: Tensor, matrix: Matrix, tp: TensorParallel) -> Tensor:
    """Leave a TP region through a matrix whose inputs are split over the ranks."""
    return matrix.plus_bias(tp.scatter(multiply(x, [matrix])[0]))
