"""ZeRO-1 on XLA: whole weights in the compute type, with sharded float32 masters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor

from titanlite.models.decoder import Decoder
from titanlite.models.shard import Shard
from titanlite.parallel.engine import Engine, EngineSettings
from titanlite.parallel.mesh import Mesh


class ZeroOne(Engine):
    """Uses the ZeRO-1 optimizer from `make_zero` for its collectives and its gradient buffers.

    The engine still does the clipping and the update, as on every device.

    Shards are padded to one size, so that all ranks run the same graphs. Loading and saving see
    copies on the host, without the padding: slicing on the device would compile.
    """

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        settings: EngineSettings,
        make_zero: Callable[[Sequence[Tensor]], Any],
    ) -> None:
        super().__init__(model, mesh, settings)
        device = self.device
        model.to(self.dtype).allocate(torch.device("cpu"))
        backbone = model.to(device).model
        backbone.frequencies = backbone.frequencies.to(device)
        # As a Python number it would give TP rank 0 a graph of its own.
        embedding: Any = backbone.embed_tokens
        embedding.first_id = torch.tensor([embedding.first_id]).to(device)

        weights = dict(model.named_parameters())
        self.zero = make_zero([weights[name] for name in self.trained])
        self.stored = {name: self.tp_shard(name, weight) for name, weight in weights.items()}
        # Each stored tensor's length along dimension 0, without its padding.
        self.lengths: dict[Tensor, int] = {
            w: len(w) for w in weights.values() if not w.requires_grad
        }
        masters = self.zero.base_optimizer.param_groups[0]["params"]
        for name, master in zip(self.trained, masters, strict=True):
            length = len(weights[name])
            first = min(length, len(master) * self.zero.local_rank)
            self.stored[name] = self.tp_shard(name, master, first)
            self.lengths[master] = min(len(master), length - first)
            # Allocate this now, or the first micro-batch would compile a graph of its own.
            master.main_grad = torch.zeros(weights[name].shape, device=device)
        for name, moments in self.optimizers[0].state.items():
            self.lengths |= dict.fromkeys(moments.values(), self.lengths[self.stored[name].local])
        # Host copies of the tensors. Loading fills them, and `refresh` sends them to the device.
        self.on_host = {
            tensor: torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in self.lengths
        }

    def masters(self) -> dict[str, Shard]:
        return {name: self.stored[name] for name in self.trained}

    def weights(self) -> dict[str, Shard]:
        return {name: self._on_host(shard) for name, shard in self.stored.items()}

    def state(self, with_optimizer: bool = True) -> dict[str, Shard]:
        return {key: self._on_host(shard) for key, shard in super().state(with_optimizer).items()}

    def _on_host(self, shard: Shard) -> Shard:
        if shard.local not in self.on_host:
            self.on_host[shard.local] = shard.local.detach().cpu()
        return shard.holding(self.on_host[shard.local][: self.lengths[shard.local]])

    def backward(self, loss: Tensor, last: bool) -> None:
        self.on_host.clear()
        loss.backward()

    def gradients(self) -> dict[str, Tensor]:
        ranks, groups = self.zero.local_world_size, self.zero.sharding_groups
        summed = {"scale_factor": ranks, "group_size": ranks, "sharding_group": groups}
        self.zero._reduce_gradients(sharding_scheme=[summed])
        return {name: self.stored[name].local.grad for name in self.trained}  # type: ignore[misc]

    @torch.no_grad()
    def refresh(self) -> None:
        if self.on_host:
            while self.on_host:
                tensor, values = self.on_host.popitem()
                tensor.copy_(values)
            torch_xla.sync()  # The next graph is then the same for new and resumed runs.
        self.zero.allgather_weights_and_update_full_parameter()
        self.zero.base_optimizer.zero_grad()
        self.zero.zero_grad()
