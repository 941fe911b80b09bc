"""`titanlite` on the null GPU, with real values: Triton's interpreter runs the generated kernels.

python -m tests.triton_kernels.interpreted train JOB.toml

It needs TRITON_INTERPRET=1. It prints the name of each kernel that it runs, once.
"""

import dataclasses
import functools
import sys

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter

from tests.triton_kernels.host_values import HostValues, from_dlpack, twin_of
from titanlite.cli import main


def launch_on_twins():
    launch = CachingAutotuner.run
    announce = functools.cache(lambda name: print(f"interpreted {name}", flush=True))

    def run(kernel, *args, **kwargs):
        announce(kernel.inductor_meta["kernel_name"])
        widen(kernel.configs[0].kwargs)
        with _disable_current_modes(), np.errstate(all="ignore"):  # Masked lanes may hold anything.
            return launch(kernel, *map(twin_of, args), **kwargs)

    CachingAutotuner.run = run


def widen(blocks):
    """The interpreter takes about as long for a large block as for a small one. Inductor's kernels
    are written to be right for any XBLOCK up to 4,096, among which autotuning chooses."""
    if blocks.keys() == {"XBLOCK"} or blocks.keys() == {"XBLOCK", "R0_BLOCK"}:
        blocks["XBLOCK"] = 512


def speed_up_the_interpreter():
    # Inductor compiles without this check too.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # A reduction with Inductor's own `maximum` would make a Python call for every element.
    triton_helpers.max2 = lambda values, axis: tl.max(values, axis)
    # Every call of a helper function patches the language anew, though once is enough.
    patch_once = functools.cache(interpreter._patch_lang)

    def call(function, *args, **kwargs):
        patch_once(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call


def complete_the_interpreter():
    # It has none of the vendor's math library, so Triton's own functions stand in.
    for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt"):
        setattr(triton_helpers.libdevice, name, lambda x, name=name: getattr(tl, name)(x))
    # Its scalars are arrays of one element, which NumPy 2.4 no longer converts to a loop's bound.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


if __name__ == "__main__":
    launch_on_twins()
    complete_the_interpreter()
    speed_up_the_interpreter()
    # Both would compute values on the GPU where `HostValues` does not see it.
    torch._inductor.config.joint_graph_constant_folding = False
    torch._C._set_only_lift_cpu_tensors(True)
    torch.from_dlpack = from_dlpack
    with HostValues():
        sys.exit(main(sys.argv[1:]))
