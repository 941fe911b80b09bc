"""Matmuls in float8, with one scale for each weight and one for each token.

A token's scale depends on that token alone, so the compiler finds it and casts in the kernel that
produces the token's values. The matmul itself takes only the weight's scale, which is its fastest
form, and the token's scale is applied by the kernel that reads the result. Scales are powers of
two, so that changing from one to another rounds nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MULTIPLE = 16  # Every dimension of a float8 matmul must be a multiple of this.


class Formats(NamedTuple):
    values: torch.dtype
    """For activations and weights."""
    gradients: torch.dtype


NVIDIA = Formats(torch.float8_e4m3fn, torch.float8_e5m2)
MI300 = Formats(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


class Scaled(NamedTuple):
    """Stands for `values * scale`."""

    values: Tensor
    scale: Tensor


class Quantized(NamedTuple):
    """A weight in both layouts, because the matmul takes only a column-major right operand."""

    weight: Tensor
    transposed: Tensor
    scale: Tensor


def find_formats(device: torch.device) -> Formats | None:
    """The formats that this device can multiply, found by trying each."""
    one, square = torch.ones((), device=device), torch.ones(MULTIPLE, MULTIPLE, device=device)
    for formats in (NVIDIA, MI300):
        left, right = square.to(formats.gradients), square.to(formats.values).T
        try:
            torch._scaled_mm(left, right, one, one, out_dtype=one.dtype)
        except (RuntimeError, ValueError):
            continue
        return formats
    return None


def quantize(weight: Tensor, dtype: torch.dtype) -> Quantized:
    weight = weight.detach()
    values, scale = _cast(weight, weight.abs().amax(), dtype)
    return Quantized(values, values.T.contiguous(), scale)


def cast_tokens(x: Tensor, dtype: torch.dtype) -> Scaled:
    """`[tokens, width]` values, with a `[tokens, 1]` scale."""
    return _cast(x, x.abs().amax(-1, keepdim=True), dtype)


def products(
    x: Scaled,
    weights: Sequence[Scaled],
    thins: Sequence[tuple[Tensor, Tensor] | None],
    dtype: torch.dtype,
) -> list[Tensor]:
    """`x @ weight.T` for each weight, plus `thin[0] @ thin[1]`, which stays in the compute type."""
    # This view makes the compiler write the values once. It would otherwise write a copy for each
    # matmul, and `transposed` would compute them again from their wider inputs.
    values = x.values.as_strided(x.values.shape, x.values.stride())
    unscaled = []
    for (weight, scale), thin in zip(weights, thins, strict=True):
        left, right = ((thin[0] / x.scale).to(dtype), thin[1]) if thin else (None, None)
        operands = values, weight, torch.ones_like(scale), scale, dtype, left, right
        unscaled.append(torch.ops.titanlite.float8_product.default(*operands))
    # Scale after the last matmul. Otherwise the compiler saves scaled copies for backward.
    # Do not end with a cast. If it changes nothing, torch 2.11 compiles a gradient of zero.
    token_scale = x.scale.to(dtype)
    return [each * token_scale for each in unscaled]


def transposed(x: Scaled) -> Scaled:
    """`x.T` with one scale for all tokens, as a weight's gradient sums over them."""
    scale = x.scale.amax()
    values = (x.values.float() * (x.scale / scale)).to(x.values.dtype)
    return Scaled(values.T.contiguous(), scale)


def weight_gradient(grad_t: Scaled, x_t: Scaled, dtype: torch.dtype) -> Tensor:
    """`grad.T @ x`, from both factors `transposed`."""
    return torch._scaled_mm(grad_t.values, x_t.values.T, grad_t.scale, x_t.scale, out_dtype=dtype)


def _cast(x: Tensor, largest: Tensor, dtype: torch.dtype) -> Scaled:
    limit = torch.finfo(dtype).max
    scale = (largest.float().clamp(min=1e-12) / limit).log2().ceil().exp2()
    # Multiplying by a power of two is exact in any type. Given `x.float()`, the compiler would
    # write a float32 copy of `x`.
    values = (x * scale.reciprocal().to(x.dtype)).clamp(-limit, limit).to(dtype)
    return Scaled(values.contiguous(), scale)


def _product(
    x: Tensor,
    weight: Tensor,
    one: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    left: Tensor | None,
    right: Tensor | None,
) -> Tensor:
    # Fast accumulation loses a few bits. Only the forward pass, in the weights' format, takes it.
    fast = x.dtype == weight.dtype
    out = torch._scaled_mm(x, weight.T, one, scale, out_dtype=dtype, use_fast_accum=fast)
    return out if left is None or right is None else out.addmm_(left, right)


# It is one operator for the same reasons as those of matmul.py.
_library = torch.library.Library("titanlite", "FRAGMENT")
_library.define(
    "float8_product(Tensor x, Tensor weight, Tensor one, Tensor scale, ScalarType dtype, "
    "Tensor? left, Tensor? right) -> Tensor"
)
_library.impl("float8_product", _product, "CompositeExplicitAutograd")
