"""SimPO (arXiv:2405.14734). The reward is an answer's mean log-probability, with no reference."""

from dataclasses import dataclass

import torch.nn.functional as F

from titanlite.models.decoder import Head
from titanlite.objectives.base import Objective, Sums
from titanlite.objectives.pair_metrics import pair_metrics
from titanlite.objectives.targets import Targets


@dataclass
class Simpo(Objective):
    beta: float
    simpo_gamma: float

    unit = "pairs"

    def __call__(self, head: Head, targets: Targets) -> Sums:
        tokens = head.log_probs(targets.labels)
        means = targets.per_example(tokens.log_probs) / targets.lengths  # [pairs, 2]
        rewards = self.beta * means
        losses = -F.logsigmoid(rewards[:, 0] - rewards[:, 1] - self.simpo_gamma)
        metrics = pair_metrics(targets, tokens, means, rewards)
        return Sums(targets.total(losses), targets.real.sum(), metrics)
