"""Runs one rank of a module with XLA's collectives carried over gloo, on loopback.

    python -m tests.backends.trainium.over_gloo MODULE [ARGUMENTS]

On a CPU, torch-xla sees a world of one and its collectives do nothing, in silence. This replaces
the three that training uses, and the questions about ranks. neuronx-distributed runs unchanged on
top; only those of its imports that need a Neuron chip, and are not installed, get stand-ins.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from titanlite.backends.trainium import detect
from titanlite.launch.ranks import MEETING_FOLDER

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
HARDWARE_SIDE = ("torch_neuronx", "neuronxcc", "libneuronxla", "nki", "boto3", "botocore")


@cache
def gloo(members, meeting):
    """A group of our own, which torch.distributed and so the product know nothing of."""
    store = dist.FileStore(f"{meeting}/gloo-{'-'.join(map(str, members))}", -1)
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return dist.ProcessGroupGloo(store, members.index(RANK), len(members), options)


def peers(groups):
    """This rank's group. Like the Neuron runtime, it wants every rank's group in every call."""
    groups = groups or [range(WORLD)]
    assert sorted(rank for group in groups for rank in group) == list(range(WORLD)), groups
    return tuple(next(group for group in groups if RANK in group))


def from_all(tensor, groups):
    members = peers(groups)
    mine = tensor.detach().cpu().contiguous()
    parts = [torch.empty_like(mine) for _ in members]
    gloo(members, os.environ[MEETING_FOLDER]).allgather([parts], [mine]).wait()
    return parts


def reduced(kind, tensor, groups):
    stacked = torch.stack(from_all(tensor, groups))
    return {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[kind](stacked, 0).to(
        tensor.dtype
    )


def deliver(compute, inputs, output):
    """XLA's calling convention: a tensor or a list, into `output` or into new tensors."""
    if isinstance(inputs, list):
        return [deliver(compute, x, output and output[i]) for i, x in enumerate(inputs)]
    result = compute(inputs).contiguous().to(inputs.device)
    if output is None:
        return result
    with torch.no_grad():
        return output.copy_(result)


def all_reduce(reduce_type, inputs, scale=1.0, groups=None, pin_layout=True):
    def compute(x):
        return (reduced(reduce_type, x, groups) * scale).to(x.dtype)

    return deliver(compute, inputs, inputs if isinstance(inputs, list) else None)


def all_gather(value, dim=0, groups=None, output=None, pin_layout=True):
    return deliver(lambda x: torch.cat(from_all(x, groups), dim), value, output)


def reduce_scatter(
    reduce_type, input, scale, scatter_dim, shard_count, groups=None, output=None, pin_layout=True
):
    def compute(x):
        assert shard_count == len(peers(groups)) and x.shape[scatter_dim] % shard_count == 0
        parts = (reduced(reduce_type, x, groups) * scale).chunk(shard_count, scatter_dim)
        return parts[peers(groups).index(RANK)]

    return deliver(compute, input, output)


class StandIn(MagicMock):
    """A module, or anything in one. As a base class or in a type hint it is `object`."""

    def __mro_entries__(self, bases):
        return ()


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self):
        self.missing = [name for name in HARDWARE_SIDE if not importlib.util.find_spec(name)]

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self.missing:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandIn(get_platform_target=lambda: "trn1", __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def be_a_rank():
    xr.world_size = xr.global_device_count = xr.process_count = lambda: WORLD
    xr.global_ordinal = xr.process_index = xr.local_ordinal = lambda: RANK
    detect.ROOT = Path(os.devnull)  # On an instance too, these ranks are a CPU's.
    sys.meta_path.append(finder := StandIns())
    if "torch_neuronx" in finder.missing:
        torch.classes.neuron = StandIn()


if __name__ == "__main__":
    be_a_rank()
    xm.all_reduce, xm.all_gather, xm.reduce_scatter = all_reduce, all_gather, reduce_scatter
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
