"""A rank's part of a tensor. Loading, saving and exporting see every layout in these terms."""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Shard:
    """The box of a whole tensor that one rank holds. It may be empty, or held by other ranks too.

    Two ranks' boxes are either the same or disjoint. Writing to `local` changes the live tensor.
    """

    local: torch.Tensor
    shape: tuple[int, ...]
    """Of the whole tensor."""
    offset: tuple[int, ...]

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> "Shard":
        return cls(tensor, tuple(tensor.shape), (0,) * tensor.dim())

    @property
    def box(self) -> tuple[slice, ...]:
        """Indexes the whole tensor to give this part."""
        return tuple(slice(at, at + n) for at, n in zip(self.offset, self.local.shape, strict=True))

    def holding(self, tensor: torch.Tensor) -> "Shard":
        """The same box of another tensor, such as a weight's optimizer state."""
        return replace(self, local=tensor)
