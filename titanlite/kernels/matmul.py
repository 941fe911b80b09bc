"""Matmuls that add to, or write into, an existing tensor, and so save passes over memory.

None of them is differentiable: they are the forward and backward passes of other kernels. On CPUs
and GPUs each is one custom operator. `torch.compile` would otherwise copy the output before each
in-place matmul, and selective recomputation can keep or drop an operator's result whole.
Trainium's compilers must see ordinary operators.
"""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

# oneDNN keeps a kernel for each shape in two caches, and an eager CPU's shapes follow the data.
# At their default size they grow by hundreds of megabytes. A micro-batch has about 20 shapes.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# torch's own float32 matmul goes to MKL, which leaves AVX-512 unused on AMD processors.
_ONEDNN = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Without these instructions, a bfloat16 matmul is ten times slower than one in float32.
_BFLOAT16 = _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def sum_of_products(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    """`lefts[0] @ rights[0] + lefts[1] @ rights[1] + ...`.

    Put a thin product first. The next matmul adds it while writing its own result, so the sum
    costs no extra pass over the output.
    """
    if lefts[0].device.type in ("cpu", "cuda"):
        return torch.ops.titanlite.sum_of_products.default(list(lefts), list(rights))
    return _sum_of_products(lefts, rights)


def concatenated_products(
    lefts: Sequence[Tensor], rights: Sequence[Tensor], scale: float
) -> Tensor:
    """`scale * lefts[i] @ rights[i]` for each `i`, side by side. They all have one shape."""
    if lefts[0].is_cuda:
        return torch.ops.titanlite.concatenated_products.default(list(lefts), list(rights), scale)
    products = [sum_of_products([left], [right]) for left, right in zip(lefts, rights, strict=True)]
    return torch.cat(products, dim=1) * scale


def gradient_sum(weight: Tensor | None) -> Tensor | None:
    """The float32 tensor in which a weight's gradient is summed, if an engine has given it one.

    A kernel that adds its gradient there returns no gradient to autograd. That saves writing the
    gradient in the compute type and reading it back.
    """
    return getattr(weight, "gradient_sum", None)


def weight_gradient(grad: Tensor, x: Tensor, total: Tensor | None) -> Tensor | None:
    """`grad.T @ x`, or None after adding that to `total`, the weight's `gradient_sum`."""
    if total is None:
        return sum_of_products([grad.T], [x])
    if total.device.type in ("cpu", "cuda"):
        torch.ops.titanlite.add_product_.default(total, grad.T, x)
    else:
        total.add_(grad.T @ x)
    return None


def _sum_of_products(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    total = lefts[0] @ rights[0]
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


def _sum_of_products_on_cpu(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    left, right = lefts[0], rights[0]
    if left.dtype == torch.bfloat16 and not _BFLOAT16:
        return _sum_of_products([x.float() for x in lefts], [x.float() for x in rights]).bfloat16()
    if not (_ONEDNN and left.dtype == torch.float32 and left.numel()):
        return _sum_of_products(lefts, rights)
    linear = torch.ops.mkldnn._linear_pointwise
    if len(lefts) == 1 and not left.is_contiguous() and 2 * right.shape[1] < min(left.shape):
        # oneDNN would copy the transposed left operand, and the thin result is cheaper to copy.
        return linear(right.T, left, None, "none", [], "").T.contiguous()
    total = linear(left, right.T, None, "none", [], "")
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total = linear.binary(left, total, right.T, None, "add")
    return total


def _concatenated_products(lefts: list[Tensor], rights: list[Tensor], scale: float) -> Tensor:
    out = lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1] * len(rights))
    for part, left, right in zip(out.chunk(len(rights), dim=1), lefts, rights, strict=True):
        part.addmm_(left, right, beta=0, alpha=scale)
    return out


def _add_product_on_cpu(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.add_(_sum_of_products_on_cpu([left], [right]))


def _add_product_on_gpu(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif torch.version.hip:  # Some ROCm builds cannot write float32 from a bfloat16 matmul.
        total.add_(left @ right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


_library = torch.library.Library("titanlite", "FRAGMENT")
# Without this tag, the compiler writes a shared input once for each call, to fix its strides.
_ANY_STRIDES = (torch.Tag.flexible_layout,)
_library.define("sum_of_products(Tensor[] lefts, Tensor[] rights) -> Tensor", tags=_ANY_STRIDES)
_library.impl("sum_of_products", _sum_of_products_on_cpu, "CPU")
_library.impl("sum_of_products", _sum_of_products, "CUDA")
_library.impl("sum_of_products", _sum_of_products, "Meta")
_library.define("concatenated_products(Tensor[] lefts, Tensor[] rights, float scale) -> Tensor")
_library.impl("concatenated_products", _concatenated_products, "CompositeExplicitAutograd")
_library.define("add_product_(Tensor(a!) total, Tensor left, Tensor right) -> ()")
_library.impl("add_product_", _add_product_on_cpu, "CPU")
_library.impl("add_product_", _add_product_on_gpu, "CUDA")
_library.impl("add_product_", lambda *_: None, "Meta")
