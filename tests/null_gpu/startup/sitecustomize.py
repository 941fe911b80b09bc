"""Replaces the few parts of a program that cannot work without a real device or other ranks.

This folder is on $PYTHONPATH, so Python runs this file first in the program and in its children.
"""

import ctypes
import faulthandler
import os
import warnings

import numpy as np
import torch
import torch._inductor.config
import torch.distributed as dist

_aten = torch.library.Library("aten", "IMPL")


def install():
    faulthandler.enable()
    # Kernels cannot be timed, so Inductor takes the first configuration of each.
    torch._inductor.config.triton.autotune_pointwise = False
    torch._inductor.config.dynamic_scale_rblock = False
    # cuDNN plans its attention on the device. These give tensors of the shapes that it would.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Replacing an operator's kernel warns.
        _aten.impl("_scaled_dot_product_cudnn_attention", _attention, "CUDA")
        _aten.impl("_scaled_dot_product_cudnn_attention_backward", _attention_backward, "CUDA")
    np.random.default_rng = lambda seed=None: _NoNormals(np.random.PCG64(seed))
    if "NULL_GPU_ALONE" in os.environ:
        _run_alone()


def _launch():
    ctypes.CDLL("libcuda.so.1").cuLaunchKernel()


def _attention(query, key, *_others, **_named):
    _launch()
    rows, heads, queries, _ = query.shape
    log_sums = query.new_empty(rows, heads, queries, 1, dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.long) for _ in range(2))
    return torch.empty_like(query), log_sums, None, None, queries, key.shape[2], seed, offset, None


def _attention_backward(_gradient, query, key, value, *_others, **_named):
    _launch()
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


class _NoNormals(np.random.Generator):
    """Drawing billions of initial weights would take minutes, and nothing reads them."""

    def standard_normal(self, size=(), dtype=np.float64):
        return np.broadcast_to(dtype(0), size)


def _run_alone():
    """NCCL's groups have their full size, as its calls do nothing. A gloo group really sends, so
    it holds only this rank."""
    start, new_group = dist.init_process_group, dist.new_group

    def init_process_group(backend=None, *_others, **_named):
        start(backend, store=dist.HashStore(), rank=0, world_size=int(os.environ["WORLD_SIZE"]))

    def new_host_group(*others, **named):
        return new_group(
            *others, **named | ({"ranks": [0]} if named.get("backend") == "gloo" else {})
        )

    dist.init_process_group, dist.new_group = init_process_group, new_host_group


install()
