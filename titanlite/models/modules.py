"""Turns declared layers into `nn.Module`s. Each holds this TP rank's part, as a plain tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.config.schema import Lora
from titanlite.kernels.float8 import Formats, Quantized
from titanlite.kernels.projection import Map, project
from titanlite.models.layers import Layer, Linear
from titanlite.models.tensor_parallel import TensorParallel
from titanlite.models.weight import Weight


@dataclass(frozen=True)
class Scope:
    """What a module needs to make its parameters: all of the job's, and its own name."""

    weights: dict[str, Weight]
    tp: TensorParallel
    lora: Lora
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def parameter(self, name: str) -> nn.Parameter | None:
        """It is on the meta device. None means that the job has no such parameter."""
        if (weight := self.weights.get(self.prefix + name)) is None:
            return None
        _, shape = weight.part(self.tp.rank, self.tp.degree)
        return nn.Parameter(torch.empty(shape, device="meta"), weight.trainable)


def build(layer: Layer, scope: Scope) -> nn.Module:
    return Matrix(scope) if isinstance(layer, Linear) else Module(layer, scope)


class Module(nn.Module):
    """A layer with its parameters. This is the `m` that `Layer.forward` gets."""

    def __init__(self, layer: Layer, scope: Scope) -> None:
        super().__init__()
        self.layer, self.tp = layer, scope.tp
        for name, part in layer.parts().items():
            if isinstance(part, Weight):
                self.register_parameter(name, scope.parameter(name))
            else:
                self.add_module(name, build(part, scope / name))

    def forward(self, *inputs: Any) -> Tensor:
        return self.layer.forward(self, *inputs)

    def dropout(self, x: Tensor, probability: float) -> Tensor:
        return F.dropout(x, probability) if probability and self.training else x

    def column_parallel(self, x: Tensor, *matrices: "Matrix") -> list[Tensor]:
        """Gather every TP rank's tokens, and give each matrix's outputs for this rank."""
        outputs = multiply(self.tp.gather(x), matrices)
        return [matrix.plus_bias(out) for matrix, out in zip(matrices, outputs, strict=True)]

    def row_parallel(self, x: Tensor, matrix: "Matrix") -> Tensor:
        """Multiply this rank's share of the inputs, and sum over the ranks for its tokens."""
        return matrix.plus_bias(self.tp.scatter(multiply(x, [matrix])[0]))


class Matrix(nn.Module):
    """A weight, with its bias and its adapter if it has them."""

    weight: Tensor
    bias: Tensor | None
    lora_A: Tensor | None
    lora_B: Tensor

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        for name in ("weight", "bias", "lora_A", "lora_B"):
            self.register_parameter(name, scope.parameter(name))
        adapters = scope.lora.adapters
        self.scale, self.dropout = (adapters.scale, adapters.dropout) if adapters else (0.0, 0.0)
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


def multiply(x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
    """`x` through each matrix and its adapter. Every projection's weight is reached here."""
    first = matrices[0]
    if any((matrix.formats is None) != (first.formats is None) for matrix in matrices):
        return [multiply(x, [matrix])[0] for matrix in matrices]  # Only some are in float8.
    maps = [Map(m.weight, m.lora_A, m.lora_B, m.quantized) for m in matrices]
    adapted = any(matrix.lora_A is not None for matrix in matrices)
    dropped = first.after_dropout(x) if adapted else None  # They share one dropout mask.
    return list(project(x, maps, first.scale, dropped, first.formats))
