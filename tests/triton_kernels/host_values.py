"""Gives the null GPU's tensors values, by keeping a twin of each in host memory.

Inside `HostValues()`, an operator that is called on GPU tensors runs on their twins, with torch's
CPU kernel. So the program takes its CUDA path and still computes real results.
"""

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten

# Besides views, these operators touch no values.
ONLY_MEMORY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.record_stream)


def twin_of(value):
    """A CPU tensor with the layout of a GPU tensor, over the twin of its storage."""
    if not (torch.is_tensor(value) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    if not hasattr(storage, "twin") or storage.twin.nbytes() != storage.nbytes():
        # All bits set is a NaN, so reading memory that nothing has written spoils the result.
        storage.twin = torch.full([storage.nbytes()], 255, dtype=torch.uint8).untyped_storage()
    return _laid_over(storage.twin, value)


def from_dlpack(tensor, original=torch.from_dlpack):
    """`torch.from_dlpack` puts a new storage over the same memory, so the twins must share too."""
    alias = original(tensor)
    if alias.is_cuda:
        alias.untyped_storage().twin = original(twin_of(tensor)).untyped_storage()
    return alias


def _laid_over(storage, like):
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


def _on_cpu(operator):
    """For an operator that only a GPU has, torch's definition of it in terms of others."""
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CPU")
    return operator if has_kernel else decomposition_table[operator]


class HostValues(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        """Otherwise torch.compile would not compile anything under this mode."""
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        on_gpu = [x for x in inputs if x.is_cuda]
        device = kwargs.get("device") or torch.device("cuda" if on_gpu else "cpu")
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        is_traced = types or torch._guards.active_fake_mode()
        uses_gpu = on_gpu or device.type == "cuda"
        if is_view or is_traced or not uses_gpu or operator.overloadpacket in ONLY_MEMORY:
            return operator(*args, **kwargs)

        host_args, host_kwargs = tree_map(twin_of, (args, kwargs))
        if device.type == "cuda" and "device" in kwargs:
            host_kwargs["device"] = torch.device("cpu")
        twins = [x for x in tree_leaves((host_args, host_kwargs)) if torch.is_tensor(x)]
        originals = {id(twin): original for twin, original in zip(twins, inputs, strict=True)}

        def back_on_device(output):
            if id(output) in originals:  # The operator worked in place.
                return originals[id(output)]
            if not torch.is_tensor(output) or device.type != "cuda":
                return output
            twin = output.untyped_storage()
            storage = torch.empty(twin.nbytes(), dtype=torch.uint8, device=device).untyped_storage()
            storage.twin = twin
            return _laid_over(storage, output)

        return tree_map(back_on_device, _on_cpu(operator)(*host_args, **host_kwargs))
