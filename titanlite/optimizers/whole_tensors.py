"""Applying a function that needs whole tensors, such as Muon's update, to sharded tensors."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.models.shard import Shard


class WholeTensors:
    """Gives each tensor an owner: the rank that gathers it and applies the function.

    The tensors are handled in rounds, in which each rank owns one. With 4 ranks and 10 tensors
    there are rounds of 4, 4 and 2. A round takes two all-to-alls under any layout: the shards go to
    their owners, and the results come back.
    """

    def __init__(self, shards: dict[str, Shard]) -> None:
        distributed = dist.is_initialized()
        self.rank, ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.shapes = {name: shard.shape for name, shard in shards.items()}
        self.boxes = _gather_boxes(shards, ranks)
        by_size = sorted(shards, key=lambda name: math.prod(self.shapes[name]))
        self.rounds = [by_size[at : at + ranks] for at in range(0, len(by_size), ranks)]
        # If several ranks hold the same shard, only one sends it: the owner, if it is among them.
        self.senders = {
            name: set({str(self.boxes[r][name]): r for r in [*range(ranks), owner]}.values())
            for names in self.rounds
            for owner, name in enumerate(names)
        }

    def apply(
        self, function: Callable[[Tensor], Tensor], parts: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Overwrite this rank's shards of one round's tensors with its shards of the results."""
        if len(self.boxes) == 1:
            return {name: function(part) for name, part in parts.items()}
        like = next(iter(parts.values()))
        nothing = [like.new_empty(0)] * len(self.boxes)
        pieces = arriving = nothing
        if self.rank < len(parts):
            mine = list(parts)[self.rank]
            whole = like.new_empty(self.shapes[mine])
            pieces = [whole[boxes[mine]] for boxes in self.boxes]
            arriving = [p if r in self.senders[mine] else nothing[0] for r, p in enumerate(pieces)]

        leaving = [p if self.rank in self.senders[n] else nothing[0] for n, p in parts.items()]
        _exchange(leaving + nothing[len(parts) :], arriving)
        if self.rank < len(parts):
            whole.copy_(function(whole))
        _exchange(pieces, [*parts.values(), *nothing[len(parts) :]])
        return parts


def _gather_boxes(shards: dict[str, Shard], ranks: int) -> list[dict[str, tuple[slice, ...]]]:
    """For each rank, the slices that select its shard of each tensor."""
    mine = {name: shard.box for name, shard in shards.items()}
    if ranks == 1 or not shards:
        return [mine] * ranks
    edges = [[span.start, span.stop] for box in mine.values() for span in box]
    sent = torch.tensor(edges, device=next(iter(shards.values())).local.device)
    received = [sent.clone() for _ in range(ranks)]
    dist.all_gather(received, sent)
    return [
        {name: tuple(slice(*next(spans)) for _ in box) for name, box in mine.items()}
        for spans in (iter(edges.tolist()) for edges in received)
    ]


def _exchange(outgoing: list[Tensor], incoming: list[Tensor]) -> None:
    """Send `outgoing[r]` to rank r, and fill `incoming[r]` from it."""
    sizes = [tensor.numel() for tensor in incoming]
    sent = torch.cat([tensor.flatten() for tensor in outgoing])
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [tensor.numel() for tensor in outgoing])
    for target, flat in zip(incoming, received.split(sizes), strict=True):
        target.copy_(flat.view(target.shape))
