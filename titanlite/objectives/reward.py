"""A reward model: the score head's one output should be higher for the chosen answer."""

import torch.nn.functional as F

from titanlite.models.decoder import Head
from titanlite.objectives.base import Objective, Sums
from titanlite.objectives.targets import Targets


class Reward(Objective):
    unit = "pairs"

    def __call__(self, head: Head, targets: Targets) -> Sums:
        # Only an example's last token is trained, so the sum over the example is that token's score.
        chosen, rejected = targets.per_example(head.scores()[:, 0]).unbind(1)
        losses = -F.logsigmoid(chosen - rejected - targets.values)
        if centering := self.settings.center_rewards_coefficient:
            losses = losses + centering * (chosen + rejected).square()
        metrics = {
            "accuracy": targets.total((chosen > rejected).float()),
            "margin": targets.total(chosen - rejected),
            "mean_reward": targets.total((chosen + rejected) / 2),
        }
        return Sums(targets.total(losses), targets.real.sum(), metrics)
