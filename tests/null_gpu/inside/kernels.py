"""Lists the kernels that a process launches, each with its FLOPs and the bytes that it moves.

The driver reports matmuls, Inductor's launcher reports Triton kernels, and a dispatch mode reports
torch's own. A kernel is taken to read each input once and to write each output once.
"""

import ctypes
from collections import Counter
from math import inf, prod

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MATMUL_CALLBACK = ctypes.CFUNCTYPE(None, *[ctypes.c_long] * 4, *[ctypes.c_int] * 3)
# These write their first argument without reading it.
OVERWRITING = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "random_")
# These touch only the indexed part of their first argument.
GATHERING = ("embedding", "index_select", "gather", "index")
SCATTERING = ("index_add_", "index_put_", "_index_put_impl_", "scatter_")


class KernelList(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, driver, launches):
        super().__init__()
        self.driver, self.launches = driver, launches
        self.found, self.listed, self.started = Counter(), 0, False

    @classmethod
    def ignore_compile_internals(cls):
        return True  # Otherwise compiled functions would run eagerly.

    def start_anew(self):
        """The kernels since the last call, as `[kind, name, FLOPs, bytes, how often]`."""
        if not self.started:
            self.started = True
            self._listen()
        found, self.found = self.found, Counter()
        return [[*kernel, count] for kernel, count in found.items()]

    def _listen(self):
        self.__enter__()
        self.callback = MATMUL_CALLBACK(self._matmul)
        pointer = ctypes.c_void_p.in_dll(self.driver, "null_on_matmul")
        pointer.value = ctypes.cast(self.callback, ctypes.c_void_p).value
        launch = CachingAutotuner.run

        def run(kernel, *arguments, **named):
            self._triton(kernel, arguments)
            return launch(kernel, *arguments, **named)

        CachingAutotuner.run = run

    def _add(self, kind, name, flops, moved):
        self.found[kind, name, flops, moved] += 1
        self.listed += 1

    def _matmul(self, m, n, k, batch, input_bytes, output_bytes, accumulates):
        moved = (m + n) * k * input_bytes + m * n * output_bytes * (1 + accumulates)
        kind = {1: "float8", 2: "bfloat16", 4: "float32"}[input_bytes]
        self._add(kind, f"{n} x {k} x {m}", 2 * m * n * k * batch, moved * batch)

    def _triton(self, kernel, arguments):
        named = dict(zip(kernel.triton_meta["signature"], arguments, strict=False))
        name = kernel.inductor_meta["kernel_name"]
        # A kernel that gathers or scatters touches only one value for each of its loads.
        points = prod(value for key, value in named.items() if key.endswith("numel"))
        most = (
            points * max(1, kernel.inductor_meta.get("num_load", 1)) if "xnumel" in named else inf
        )
        moved = sum(
            _bytes(value, most) * (1 + key.startswith("in_out")) for key, value in named.items()
        )
        if "arg_Q" not in named:
            return self._add("pointwise", name, 0, moved)
        # Which tiles flex attention skips depends on values, so this is for one key of each query.
        matmuls = 5 if "arg_DO" in named else 2
        self._add("flex attention", name, 2 * matmuls * named["arg_Q"].numel(), moved)

    def __torch_dispatch__(self, operator, _types, arguments=(), named=None):
        before, listed = self.launches(), self.listed
        result = operator(*arguments, **named or {})
        if not hasattr(operator, "overloadpacket"):  # Recomputation wraps a random operator.
            at = next(n for n, each in enumerate(arguments) if callable(each))
            operator, arguments = arguments[at], arguments[at + 1 :]
        name = operator.overloadpacket.__name__
        if "cudnn_attention" in name:
            query, matmuls = (arguments[1], 5) if "backward" in name else (arguments[0], 2)
            flops = 2 * matmuls * query.numel() * query.shape[2] // 2  # Half is masked.
            self._add("cudnn attention", name, flops, _bytes((arguments, result)))
        elif self.launches() - before > self.listed - listed:
            self._add("pointwise", name, 0, _moved(operator, arguments, result))
        return result


def _moved(operator, arguments, result):
    name = operator.overloadpacket.__name__
    if name in GATHERING:
        return _bytes(arguments[1:]) + 2 * _bytes(result)
    if name in SCATTERING:
        return 3 * _bytes(arguments[1:])
    pairs = zip(operator._schema.arguments, arguments, strict=False)
    changed = [value for declared, value in pairs if declared.is_write]
    read = arguments[1:] if name in OVERWRITING or name.endswith("_like") else arguments
    return _bytes(read) + _bytes(changed or result)


def _bytes(tensors, most=inf):
    """A dimension that is only broadcast takes no memory."""
    total = 0
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            sizes = [
                size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride
            ]
            total += min(prod(sizes), most) * tensor.element_size()
    return total
