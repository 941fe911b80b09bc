"""Several linear maps of one input, each with an optional LoRA adapter, as one autograd node.

An adapted map is `x @ W.T + low @ B.T`, where `low = scale * x @ A.T`. `W + BA` is never formed,
because a young adapter is smaller than the rounding step of a bfloat16 W. The outputs stay apart,
so the backward pass concatenates no large tensor, and its matmuls add into one input gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from titanlite.kernels import float8
from titanlite.kernels.float8 import Formats, Quantized, Scaled
from titanlite.kernels.matmul import (
    concatenated_products,
    gradient_sum,
    sum_of_products,
    weight_gradient,
)


class Map(NamedTuple):
    weight: Tensor
    lora_A: Tensor | None = None
    lora_B: Tensor | None = None
    quantized: Quantized | None = None
    """The weight in float8, if it has been cast ahead."""


class _Operands(NamedTuple):
    """What the autograd function takes for each map. It must be given plain tensors."""

    weight: Tensor
    lora_B: Any
    weight_sum: Tensor | None
    lora_B_sum: Tensor | None
    weight8: Any
    transposed8: Any
    scale8: Any


def project(
    x: Tensor,
    maps: Sequence[Map],
    scale: float = 1.0,
    dropped: Tensor | None = None,
    formats: Formats | None = None,
) -> tuple[Tensor, ...]:
    """`x` through each map. The adapters read `dropped`, which is `x` after dropout, if given.

    With `formats`, the weights' matmuls are in float8 and the adapters' stay in the compute type.
    """
    operands: list[Tensor | None] = []
    for weight, _, lora_B, quantized in maps:
        if formats and quantized is None:
            quantized = float8.quantize(weight, formats.values)
        # Validation must not see the sums: they appear in step 1, and it would compile again.
        sums = [gradient_sum(w) if torch.is_grad_enabled() else None for w in (weight, lora_B)]
        operands += [weight, lora_B, *sums]
        operands += [*quantized] if formats and quantized else [None, None, None]
    # The adapters' first halves have one input, so they share one matmul.
    all_A = [each.lora_A for each in maps if each.lora_A is not None]
    lora_A = torch.cat(all_A) if len(all_A) > 1 else all_A[0] if all_A else None
    dtypes = [*formats] if formats else [None, None]
    return _Project.apply(x, dropped if all_A else None, lora_A, scale, *dtypes, *operands)


def _by_map(operands: Sequence[Any]) -> list[_Operands]:
    count = len(_Operands._fields)
    return [_Operands(*operands[at : at + count]) for at in range(0, len(operands), count)]


def _split(low: Any, maps: list[_Operands]) -> list[Any]:
    """Each map's columns of `low`; None for a map without an adapter."""
    adapted = sum(each.lora_B is not None for each in maps)
    parts = list(low.chunk(adapted, dim=1)) if adapted else []
    return [None if each.lora_B is None else parts.pop(0) for each in maps]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        lora_A: Tensor | None,
        scale: float,
        values_format: torch.dtype | None,
        gradients_format: torch.dtype | None,
        *operands: Any,
    ) -> tuple[Tensor, ...]:
        maps, adapter_input, low = _by_map(operands), None, None
        if lora_A is not None:
            adapter_input = x if dropped is None else dropped
            low = concatenated_products([adapter_input], [lora_A.T], scale)
        x8 = float8.cast_tokens(x, values_format) if values_format else None

        parts = zip(maps, _split(low, maps), strict=True)
        thins = [None if part is None else (part, each.lora_B.T) for each, part in parts]
        if x8:
            weights8 = [Scaled(each.weight8, each.scale8) for each in maps]
            outputs = float8.products(x8, weights8, thins, x.dtype)
        else:
            pairs = zip(maps, thins, strict=True)
            outputs = [_dense([x], [each.weight.T], thin) for each, thin in pairs]

        # Only a trained weight's gradient needs the input.
        trained = any(each.weight.requires_grad for each in maps)
        kept = [None, None] if not trained else [*x8] if x8 else [x, None]
        ctx.save_for_backward(*kept, adapter_input, low, lora_A, *operands)
        ctx.scale, ctx.format, ctx.has_dropout = scale, gradients_format, dropped is not None
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, adapter_input, low, lora_A, *operands = ctx.saved_tensors
        maps = _by_map(operands)
        grad_x = grad_dropped = grad_A = thin = None
        if lora_A is not None:
            adapted = [i for i, each in enumerate(maps) if each.lora_B is not None]
            all_B = [maps[i].lora_B for i in adapted]
            grad_low = concatenated_products([grads[i] for i in adapted], all_B, ctx.scale)
            grad_A = weight_gradient(grad_low, adapter_input, None)
            if not ctx.has_dropout:
                thin = grad_low, lora_A
            elif ctx.needs_input_grad[1]:
                grad_dropped = sum_of_products([grad_low], [lora_A])

        grads_W: list[Tensor | None] = [None for _ in maps]
        if ctx.format:
            grads8 = [float8.cast_tokens(grad, ctx.format) for grad in grads]
            if ctx.needs_input_grad[0]:
                grad_x = _float8_input_gradient(grads8, maps, thin, grads[0].dtype)
            if x is not None:
                grads_W = _float8_weight_gradients(grads8, Scaled(x, x_scale), maps)
        else:
            if ctx.needs_input_grad[0]:
                grad_x = _dense(grads, [each.weight for each in maps], thin)
            if x is not None:
                pairs = zip(grads, maps, strict=True)
                grads_W = [weight_gradient(grad, x, each.weight_sum) for grad, each in pairs]

        results = [grad_x, grad_dropped, grad_A, None, None, None]
        for grad, each, part, grad_W in zip(grads, maps, _split(low, maps), grads_W, strict=True):
            grad_B = None if part is None else weight_gradient(grad, part, each.lora_B_sum)
            results += [grad_W, grad_B, *[None] * (len(each) - 2)]
        return tuple(results)


def _dense(
    lefts: Sequence[Tensor], rights: Sequence[Tensor], thin: tuple[Tensor, Tensor] | None
) -> Tensor:
    if thin is None:
        return sum_of_products(lefts, rights)
    return sum_of_products([thin[0], *lefts], [thin[1], *rights])


def _float8_input_gradient(
    grads: list[Scaled],
    maps: list[_Operands],
    thin: tuple[Tensor, Tensor] | None,
    dtype: torch.dtype,
) -> Tensor:
    """A float8 matmul cannot add to its output, so the kernel that reads the parts sums them."""
    parts: list[Tensor] = []
    for grad, each in zip(grads, maps, strict=True):
        weight = Scaled(each.transposed8, each.scale8)
        parts += float8.products(grad, [weight], [None if parts else thin], dtype)
    return sum(parts[1:], parts[0])


def _float8_weight_gradients(
    grads: list[Scaled], x: Scaled, maps: list[_Operands]
) -> list[Tensor | None]:
    x_t, results = float8.transposed(x), []
    for grad, each in zip(grads, maps, strict=True):
        result = float8.weight_gradient(float8.transposed(grad), x_t, each.weight.dtype)
        if each.weight_sum is not None:
            each.weight_sum.add_(result)
        results.append(result if each.weight_sum is None else None)
    return results
