"""The engine for one device or for replication: every data-parallel rank has whole weights."""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from titanlite.models.decoder import Decoder
from titanlite.models.shard import Shard
from titanlite.optimizers.adamw import AdamW
from titanlite.parallel.engine import Engine, EngineSettings, refuse_unused
from titanlite.parallel.mesh import Mesh

BUCKET_VALUES = 2**26
ALIGNMENT = 32  # Fused optimizers take a slower path for a gradient that is not aligned.
LARGE_WEIGHT = 2**22  # If weights average this size, one kernel for each keeps a GPU busy.


class Bucket:
    """The float32 gradient sums of some weights, in one tensor so that one all-reduce sends them.

    Kernels add a matrix's gradient to its sum directly. The gradients that come from autograd are
    small and many, so they are added together when the bucket's last one has arrived.
    """

    def __init__(self, weights: dict[str, nn.Parameter], device: torch.device) -> None:
        sizes = [-(-weight.numel() // ALIGNMENT) * ALIGNMENT for weight in weights.values()]
        self.weights, self.flat = weights, torch.zeros(sum(sizes), device=device)
        self.sums = {
            name: part[: weight.numel()].view_as(weight)
            for (name, weight), part in zip(weights.items(), self.flat.split(sizes), strict=True)
        }
        self.awaited: set[str] = set()
        self.group, self.reduction = None, None
        # Holding a weight's node in the autograd graph keeps its hook alive.
        self.nodes = [torch.autograd.graph.get_gradient_edge(w).node for w in weights.values()]
        for (name, weight), node in zip(weights.items(), self.nodes, strict=True):
            # The reference is weak, as Python cannot collect a cycle that passes through a hook.
            node.register_hook(partial(Bucket._on_gradient, weakref.proxy(self), name))
            # The compiler treats a write to a view as a write to the whole bucket. A tensor from
            # DLPack shares the same memory without being a view.
            if weight.numel() and device.type in ("cpu", "cuda"):
                weight.gradient_sum = torch.from_dlpack(self.sums[name])  # type: ignore[attr-defined]

    def expect(self, group: Any) -> None:
        """Prepare for a backward pass. If `group` is given, all-reduce over it when complete."""
        self.awaited, self.group = set(self.weights), group

    def _on_gradient(self, arrived: str, *_: Any) -> None:
        self.awaited.discard(arrived)
        if self.awaited:
            return
        grads = {name: w.grad for name, w in self.weights.items() if w.grad is not None}
        if grads:
            # Convert them first. `_foreach_add_` is fused on a GPU only if the dtypes are equal.
            flat = torch.cat([grad.flatten() for grad in grads.values()]).float()
            parts = flat.split([grad.numel() for grad in grads.values()])
            torch._foreach_add_([self.sums[name].view(-1) for name in grads], parts)
        for name in grads:
            self.weights[name].grad = None
        if self.group is not None:  # This overlaps with the rest of the backward pass.
            self.reduction = dist.all_reduce(self.flat, group=self.group, async_op=True)


class Replicas(Engine):
    """The model's parameters are in the compute type, cast from the masters once a step."""

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        settings: EngineSettings,
        compiler: Callable[[Any], Any] | None = None,
    ) -> None:
        """With a `compiler`, one kernel updates and casts a weight and zeroes its gradient."""
        super().__init__(model, mesh, settings)
        model.to(self.dtype).allocate(self.device)
        self.gradient_copies = mesh.replicas
        self.stored: dict[str, Tensor] = dict(model.named_parameters())
        # In float32, a parameter is its own master.
        cast = self.trained if self.dtype != torch.float32 else []
        self.casts = {name: self.stored[name].detach() for name in cast}
        self.stored |= {
            name: torch.empty_like(self.stored[name], dtype=torch.float32) for name in cast
        }
        values = sum(self.stored[name].numel() for name in self.trained)
        large = values >= LARGE_WEIGHT * len(self.trained)
        self.compiler = compiler if large and settings.optimizer.name == "AdamW" else None

    def weights(self) -> dict[str, Shard]:
        return {name: self.tp_shard(name, tensor.detach()) for name, tensor in self.stored.items()}

    @cached_property
    def buckets(self) -> list[Bucket]:
        """They are in the order of the backward pass, and are allocated only when training."""
        groups: list[dict[str, nn.Parameter]] = [{}]
        for name in reversed(self.trained):
            if sum(weight.numel() for weight in groups[-1].values()) >= BUCKET_VALUES:
                groups.append({})
            groups[-1][name] = self.model.get_parameter(name)
        return [Bucket(group, self.device) for group in groups]

    def begin_micro_batch(self, last: bool) -> None:
        devices = self.mesh.devices if last and self.mesh.replicas > 1 else None
        for bucket in self.buckets:
            bucket.expect(devices.get_group("replicate") if devices else None)

    def gradients(self) -> dict[str, Tensor]:
        for bucket in self.buckets:
            refuse_unused(sorted(bucket.awaited))
            if bucket.reduction is not None:
                bucket.reduction.wait()
        return {name: total for bucket in self.buckets for name, total in bucket.sums.items()}

    def update(self, grads: dict[str, Tensor], lr: float, divisor: Tensor, skip: Tensor) -> None:
        if self.compiler is None:
            super().update(grads, lr, divisor, skip)
            torch._foreach_zero_([bucket.flat for bucket in self.buckets])
            return
        (adamw,) = self.optimizers
        assert isinstance(adamw, AdamW)
        scalars = lr, divisor, skip, self.updates
        adamw.step_in_one_pass(self.compiler, self.masters(), grads, self.casts, *scalars)

    def refresh(self) -> None:
        if self.casts:
            torch._foreach_copy_(list(self.casts.values()), [self.stored[n] for n in self.casts])
