"""Direct preference optimization (arXiv:2305.18290), and the losses that can be mixed with it."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from titanlite.models.decoder import Head
from titanlite.objectives.base import Objective, Sums
from titanlite.objectives.pair_metrics import pair_metrics
from titanlite.objectives.targets import Targets


@dataclass
class Dpo(Objective):
    beta: float
    loss_type: list[str]
    loss_weights: list[float]

    unit = "pairs"
    uses_reference = True

    def __call__(self, head: Head, targets: Targets) -> Sums:
        tokens = head.log_probs(targets.labels)
        log_probs = targets.per_example(tokens.log_probs)  # [pairs, 2]
        ratios = targets.log_ratios(log_probs)
        losses = log_probs.new_zeros(len(log_probs))
        for kind, weight in zip(self.loss_type, self.loss_weights, strict=True):
            losses = losses + weight * self._losses(kind, log_probs, ratios, targets)
        metrics = pair_metrics(targets, tokens, log_probs, self.beta * ratios)
        return Sums(targets.total(losses), targets.real.sum(), metrics)

    def _losses(self, kind: str, log_probs: Tensor, ratios: Tensor, targets: Targets) -> Tensor:
        if kind == "sft":  # Averaged over the pairs, this is the mean over all chosen tokens.
            return -log_probs[:, 0] / targets.mean_lengths[0]
        if kind == "ipo":
            chosen, rejected = (ratios / targets.lengths).unbind(1)
            return (chosen - rejected - 1 / (2 * self.beta)).square()
        margins = self.beta * (ratios[:, 0] - ratios[:, 1])
        return F.relu(1 - margins) if kind == "hinge" else -F.logsigmoid(margins)
