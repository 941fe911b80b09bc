"""This rank's place in the layout, and the process groups that go with it."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from titanlite.config.resolved import Parallelism
from titanlite.models.tensor_parallel import TensorParallel


@dataclass(frozen=True)
class Mesh:
    """The axes are replicate, shard and TP. TP is innermost, so a TP group stays in one node."""

    tp: TensorParallel
    replicas: int = 1
    shards: int = 1
    data_rank: int = 0
    devices: DeviceMesh | None = None

    @property
    def data_ranks(self) -> int:
        return self.replicas * self.shards

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce `x`, in place, over every rank of the job."""
        if self.devices is not None:
            dist.all_reduce(x)
        return x


def build_mesh(layout: Parallelism, kv_heads: int, device_type: str) -> Mesh:
    replicas, shards, degree = (
        layout.data_parallel_replicate_degree,
        layout.data_parallel_shard_degree,
        layout.tensor_parallel_degree,
    )
    if replicas * shards * degree == 1:
        return Mesh(TensorParallel())
    devices = init_device_mesh(
        device_type, (replicas, shards, degree), mesh_dim_names=("replicate", "shard", "tp")
    )
    groups = {degree: devices.get_group("tp")}
    if 1 < (copies := degree // kv_heads) < degree:  # The ranks that hold the same KV head.
        groups[copies], _ = dist.new_subgroups(copies)
    data_rank, tp_rank = divmod(dist.get_rank(), degree)
    return Mesh(TensorParallel(tp_rank, degree, groups), replicas, shards, data_rank, devices)
