"""Compiles every Triton kernel in a folder of Inductor's for AMD's gfx942 (MI300X).

python -m tests.triton_kernels.for_amd FOLDER
"""

import sys
from pathlib import Path

import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

GFX942 = GPUTarget("hip", "gfx942", warp_size=64)


def kernels_in(folder):
    """Inductor writes each kernel to a module of its own, and again as text in its callers."""
    for path in sorted(folder.glob("??/*.py")):
        source = path.read_text()
        if "@triton.jit" in source and "async_compile" not in source:
            members = vars(PyCodeCache.load(source)).values()
            yield from (member for member in members if isinstance(member, CachingAutotuner))


def compile_for_amd(kernel):
    config = kernel.configs[0]
    meta = kernel._create_compile_meta(config)
    source = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
    options = {"num_warps": config.num_warps, "num_stages": 1}
    return triton.compile(source, GFX942, options).asm["hsaco"]


if __name__ == "__main__":
    for kernel in kernels_in(Path(sys.argv[1])):
        assert compile_for_amd(kernel).startswith(b"\x7fELF")
        print(f"compiled {kernel.inductor_meta['kernel_name']}", flush=True)
