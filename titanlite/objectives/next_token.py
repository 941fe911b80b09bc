"""The cross-entropy of each trained token: pretraining and supervised fine-tuning."""

from titanlite.models.decoder import Head
from titanlite.objectives.base import Objective, Sums
from titanlite.objectives.targets import Targets


class NextToken(Objective):
    unit = "tokens"

    def __call__(self, head: Head, targets: Targets) -> Sums:
        loss, correct = head.cross_entropy(targets.labels)
        return Sums(loss, (targets.labels >= 0).sum(), correct=correct)
