"""An engine holds the weights and gradients, and turns the gradients into new weights.

Losses and gradients are summed, never averaged, until the step divides them by the count of the
whole global batch. That is why no split over ranks or micro-batches changes the result.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from titanlite.config.resolved import Optimizer, Training
from titanlite.errors import JobError
from titanlite.models.decoder import Decoder
from titanlite.models.shard import Shard
from titanlite.optimizers.adamw import AdamW
from titanlite.optimizers.muon import Muon
from titanlite.parallel.mesh import Mesh


class EngineSettings(NamedTuple):
    training: Training
    optimizer: Optimizer
    device: torch.device


class Engine(ABC):
    """The base of each way of storing the weights. It is given a model on the meta device."""

    gradient_copies = 1
    """How many data-parallel ranks hold the same gradient shard. The norm counts it once."""

    def __init__(self, model: Decoder, mesh: Mesh, settings: EngineSettings) -> None:
        self.model, self.mesh, self.settings, self.device = model, mesh, settings, settings.device
        self.dtype = getattr(torch, settings.training.mixed_precision_param)
        self.trained = [name for name, weight in model.weights.items() if weight.trainable]
        self.updates = torch.zeros((), device=self.device)  # Counts the steps not skipped.

    @abstractmethod
    def weights(self) -> dict[str, Shard]:
        """This rank's shard of every weight. For a trained weight, it is the float32 master."""

    def begin_micro_batch(self, last: bool) -> None:  # noqa: B027
        """Called before a forward pass of training. `last` marks the step's last micro-batch."""

    def backward(self, loss: Tensor, last: bool) -> None:
        """Run a micro-batch's backward pass, adding to the step's gradients."""
        loss.backward()

    @abstractmethod
    def gradients(self) -> dict[str, Tensor]:
        """For each master, its float32 gradient summed over the data-parallel ranks."""

    @abstractmethod
    def refresh(self) -> None:
        """Update any copies of the weights after the masters have changed."""

    def tp_shard(self, name: str, local: Tensor, start: int = 0) -> Shard:
        """Wrap `local` in a `Shard`. It starts at `start` along dimension 0 of this TP rank's part
        of the weight."""
        weight = self.model.weights[name]
        offset, _ = weight.part(self.mesh.tp.rank, self.mesh.tp.degree)
        return Shard(local, weight.shape, (offset[0] + start, *offset[1:]))

    def masters(self) -> dict[str, Shard]:
        """The trained weights, as the optimizer updates them."""
        weights = self.weights()
        return {name: weights[name] for name in self.trained}

    @cached_property
    def optimizers(self) -> list[AdamW | Muon]:
        masters, settings = self.masters(), self.settings.optimizer
        if settings.name == "AdamW":
            return [AdamW(settings, masters)]
        groups = {name: weight.group for name, weight in self.model.weights.items()}
        hidden = {name: masters[name] for name in masters if groups[name] == "hidden matrix"}
        others = {name: master for name, master in masters.items() if name not in hidden}
        return [Muon(settings, hidden), AdamW(settings, others)]

    def state(self, with_optimizer: bool = True) -> dict[str, Shard]:
        """The tensors that a checkpoint holds, by their keys in it."""
        weights = self.masters()
        state = {f"model.{name}": weights[name] for name in self.trained}
        for optimizer in self.optimizers if with_optimizer else []:
            for name, kinds in optimizer.state.items():
                for kind, tensor in kinds.items():
                    state[f"optimizer.{name}.{kind}"] = weights[name].holding(tensor)
        return state

    def all_reduce(self, sums: Tensor, squares: Tensor | None = None) -> Tensor:
        """All-reduce `sums` over the data-parallel ranks, and the squared gradient norm `squares`
        over all ranks, in one collective.

        The ranks of a TP group have the same `sums`, so each contributes an equal fraction of it.
        """
        # Sending it from one TP rank would give that rank a graph of its own on Trainium.
        sums = sums / self.mesh.tp.degree
        return self.mesh.sum(sums if squares is None else torch.cat([sums, squares[None]]))

    @torch.no_grad()
    def clip_and_update(self, lr: float, sums: Tensor) -> Tensor:
        """Average, clip and update, without waiting for the device.

        `sums` starts with this rank's loss and the number to divide it by. Returns the totals
        over all ranks, followed by the gradient's norm before clipping.
        """
        grads = self.gradients()
        totals = self.all_reduce(sums, self._reduce_over_tp(grads) / self.gradient_copies)
        loss, count = totals[0], totals[1]
        norm = totals[-1].sqrt() / count.clamp(min=1)
        skip = ~(norm + loss).isfinite() | (count == 0)
        divisor = count
        if self.settings.training.max_norm:
            divisor = count * ((norm + 1e-6) / self.settings.training.max_norm).clamp(min=1)
        self.updates += ~skip
        self.update(grads, lr, divisor, skip)
        return torch.cat([totals[:-1], norm[None]])

    def update(self, grads: dict[str, Tensor], lr: float, divisor: Tensor, skip: Tensor) -> None:
        """Apply the optimizers to `grads / divisor`, unless `skip`, and prepare the next step."""
        weights = self.masters()
        for optimizer in self.optimizers:
            optimizer.step(weights, grads, lr, divisor, skip, self.updates)
        self.refresh()

    def _reduce_over_tp(self, grads: dict[str, Tensor]) -> Tensor:
        """All-reduce the gradients of weights that several TP ranks hold, such as the norms.

        Returns this rank's share of the gradient's squared norm.
        """
        tp, by_copies = self.mesh.tp, defaultdict(list)
        for name, grad in grads.items():
            by_copies[self.model.weights[name].copies(tp.degree)].append(grad)
        squares = torch.zeros((), device=self.device)
        for copies, group in by_copies.items():
            if copies > 1:
                flat = tp.sum_copies(torch.cat([grad.flatten() for grad in group]), copies)
                for grad, summed in zip(group, flat.split([g.numel() for g in group]), strict=True):
                    grad.copy_(summed.view_as(grad))
            squares += _squared_norm(group) / copies
        return squares


def refuse_unused(names: list[str]) -> None:
    """Stop if the backward pass missed these trained weights. They would only decay."""
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise JobError(
            f"The job trains {names[0]}{more}, but the objective's loss does not depend on that. "
            "Use the model's head in the loss, or train adapters that leave it out (lora.rank)."
        )


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors)).square().sum()
    # Take each vector's norm first. A CPU's float32 sum over a whole embedding table is 0.1% off.
    return torch.cat([t.norm(dim=-1).flatten() for t in tensors]).square().sum()
