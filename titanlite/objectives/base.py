"""The interface between the training loop and an objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from titanlite.models.decoder import Head
from titanlite.objectives.targets import Targets


class Mean(NamedTuple):
    """A sum, with the number of things that it is a sum over."""

    total: Tensor
    items: Tensor


class Sums(NamedTuple):
    """One micro-batch's result. Nothing in it is averaged.

    The loop adds these up over the micro-batches and the ranks of a step, and divides once by
    `items`. That is why the way a batch is split does not change the result.
    """

    loss: Tensor
    items: Tensor
    """How many things the loss is a sum over, such as trained tokens or pairs."""
    metrics: Mapping[str, Tensor | Mean] = {}
    """More sums to log. A plain tensor is divided by `items`. Always return the same names."""
    correct: Tensor | None = None
    """For each scored token, whether the model got it right. Validation's accuracy uses it."""


class Objective(ABC):
    """It is made with the job's `[objective]` settings as keyword arguments."""

    unit = "items"
    """What `Sums.items` counts, as `titanlite eval` prints it."""
    uses_reference = False
    """Whether it calls `Targets.log_ratios`. The examples are then scored before training."""
    has_baseline = False
    """Whether each row's second example goes to `baseline`, and only its first is trained."""

    @abstractmethod
    def __call__(self, head: Head, targets: Targets) -> Sums:
        """Score a micro-batch. Reading a tensor's value here would stall a GPU, and a shape that
        depends on the values would make Trainium compile again."""

    def baseline(self, head: Head, targets: Targets) -> Mean:
        """Called first, without gradients. `Targets.baseline` is then the global batch's mean."""
        raise NotImplementedError

    def derived_metrics(self, means: Mapping[str, float | None]) -> dict[str, float | None]:
        """Metrics that are computed from the means of the others."""
        return {}
