"""FSDP2 and HSDP: shards each TP rank's weights along dimension 0 over the data-parallel ranks."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from titanlite.models.decoder import Decoder
from titanlite.models.shard import Shard
from titanlite.parallel.engine import Engine, EngineSettings, refuse_unused
from titanlite.parallel.mesh import Mesh


class FullySharded(Engine):
    """Each block is an FSDP2 unit. The root holds the last norm, the embedding and the head,
    because the last two may be one weight.
    """

    def __init__(self, model: Decoder, mesh: Mesh, settings: EngineSettings, reshard: str) -> None:
        """`reshard` is `parallelism.fsdp_reshard_after_forward`."""
        super().__init__(model, mesh, settings)
        assert mesh.devices is not None
        self.gradient_copies = mesh.replicas
        for weight in model.parameters():
            if not weight.requires_grad:
                weight.data = weight.data.to(self.dtype)

        devices = mesh.devices["replicate", "shard"] if mesh.replicas > 1 else mesh.devices["shard"]
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        self.reshard = reshard
        self.units: list[Any] = [*model.model.layers, model]
        for unit in self.units:
            # The backward pass starts with the root and the last block, so keep them gathered.
            keep = self.reshard == "never" or (
                self.reshard == "default" and unit in self.units[-2:]
            )
            fully_shard(unit, mesh=devices, mp_policy=precision, reshard_after_forward=not keep)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        if self.device.type in ("cuda", "cpu"):  # A CPU gains nothing, but it tests a GPU's path.
            self._gather_on_the_main_stream()
        model.allocate(self.device)
        self.sharded: dict[str, Any] = dict(model.named_parameters())

    def _gather_on_the_main_stream(self) -> None:
        """Allocate the all-gather buffers where the rest of the step can reuse their memory.

        By default FSDP2 allocates them on a stream of its own, whose cached memory no other stream
        can use: gigabytes, for the embedding and the head. NCCL still overlaps with computation,
        but each unit must then prefetch the next one explicitly.
        """
        *blocks, root = self.units
        root._set_unshard_async_op(True)
        for unit, following in pairwise([root, *blocks]):
            unit.set_modules_to_forward_prefetch([following])

    @torch.no_grad()
    def weights(self) -> dict[str, Shard]:
        # Look the shards up each time, as FSDP2 may move a padded one when the model first runs.
        shards = {}
        for name, weight in self.sharded.items():
            length = weight.shape[0]
            start = -(-length // self.mesh.shards) * (self.mesh.data_rank % self.mesh.shards)
            shards[name] = self.tp_shard(name, weight.to_local().detach(), min(start, length))
        return shards

    def backward(self, loss: Tensor, last: bool) -> None:
        root = self.units[-1]
        root.set_requires_all_reduce(last)  # Under HSDP, replicas all-reduce only once a step.
        root.set_reshard_after_backward(last or self.reshard != "never")
        loss.backward()

    def gradients(self) -> dict[str, Tensor]:
        refuse_unused([name for name in self.trained if self.sharded[name].grad is None])
        return {name: self.sharded[name].grad.to_local() for name in self.trained}

    def refresh(self) -> None:
        for name in self.trained:
            self.sharded[name].grad = None
