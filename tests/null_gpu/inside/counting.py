"""Counts what a process asks of the null GPU, in all and in each step."""

import ctypes
import functools
import pkgutil

import torch
from kernels import KernelList
from torch._dynamo.utils import counters

DRIVER = ctypes.CDLL("libcuda.so.1")


def _driver_count(name):
    return ctypes.c_long.in_dll(DRIVER, f"null_{name}").value


def _so_far():
    return {
        "launches": _driver_count("launches"),
        "waits": _driver_count("waits"),
        "retries": torch.cuda.memory_stats().get("num_alloc_retries", 0),
        "graphs": counters["stats"]["unique_graphs"],
    }


class Steps:
    """Wraps the function named `module:name`. A step lasts from one call of it to the next."""

    def __init__(self, name, with_kernels):
        self.steps, self.at_last_call = [], None
        self.kernels = (
            KernelList(DRIVER, lambda: _driver_count("launches")) if with_kernels else None
        )
        path, _, attribute = name.replace(":", ".").rpartition(".")
        owner = pkgutil.resolve_name(path)
        take_step = getattr(owner, attribute)

        @functools.wraps(take_step)
        def counted(*arguments, **named):
            self._begin_step()
            return take_step(*arguments, **named)

        setattr(owner, attribute, counted)

    def _begin_step(self):
        now = _so_far()
        if self.at_last_call:
            self.steps.append({name: now[name] - self.at_last_call[name] for name in now})
            if self.kernels:  # Listing starts with the second step, when all is compiled.
                self.steps[-1]["kernels"] = self.kernels.start_anew()
        self.at_last_call = now

    def report(self):
        peaks = {
            "allocated_gib": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        }
        return {"total": _so_far() | peaks, "steps": self.steps}
