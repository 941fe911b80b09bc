"""The cross-entropy of each trained token: pretraining and supervised fine-tuning."""

from titanlite.models.decoder import Head, MicroBatch
from titanlite.objectives.base import Objective, Sums


class NextToken(Objective):
    def __call__(self, head: Head, batch: MicroBatch) -> Sums:
        loss, correct = head.cross_entropy(batch.labels)
        return Sums(loss, (batch.labels >= 0).sum(), correct, {})
