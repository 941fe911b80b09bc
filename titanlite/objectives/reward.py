"""A reward model: the score head's one output should be higher for the chosen answer."""

from dataclasses import dataclass

import torch.nn.functional as F

from titanlite.models.decoder import Head
from titanlite.objectives.base import Objective, Sums
from titanlite.objectives.targets import Targets


@dataclass
class Reward(Objective):
    center_rewards_coefficient: float

    unit = "pairs"

    def __call__(self, head: Head, targets: Targets) -> Sums:
        # Only an example's last token has a label, so the sum is that token's score.
        chosen, rejected = targets.per_example(head.scores()[:, 0]).unbind(1)
        losses = -F.logsigmoid(chosen - rejected - targets.values)
        if centering := self.center_rewards_coefficient:
            losses = losses + centering * (chosen + rejected).square()
        metrics = {
            "accuracy": targets.total((chosen > rejected).float()),
            "margin": targets.total(chosen - rejected),
            "mean_reward": targets.total((chosen + rejected) / 2),
        }
        return Sums(targets.total(losses), targets.real.sum(), metrics)
