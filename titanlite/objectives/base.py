"""The interface between the training loop and an objective."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from titanlite.models.decoder import Head, MicroBatch


class Sums(NamedTuple):
    """One micro-batch's result. Nothing in it is averaged.

    The loop adds these up over the micro-batches and the ranks of a step, and divides once by
    `items`. That is why the way a batch is split does not change the result.
    """

    loss: Tensor
    items: Tensor
    """How many things the loss is a sum over, such as trained tokens."""
    correct: Tensor
    """For each scored token, whether the model got it right. Validation's accuracy uses it."""
    metrics: dict[str, Tensor]
    """More sums, which are divided by `items` and logged. Always return the same names."""


class Objective(ABC):
    @abstractmethod
    def __call__(self, head: Head, batch: MicroBatch) -> Sums:
        """Score a micro-batch. Reading a tensor's value here would stall a GPU, and a shape that
        depends on the values would make Trainium compile again."""
