"""Classification: the cross-entropy of the score head's output at each example's last token."""

from dataclasses import dataclass

import torch

from titanlite.models.decoder import Head
from titanlite.objectives.base import Objective, Sums
from titanlite.objectives.targets import Targets


@dataclass
class Classify(Objective):
    labels: list[str]

    unit = "examples"

    def __call__(self, head: Head, targets: Targets) -> Sums:
        scores, labels = head.scores(), targets.labels
        # A skipped token's label is negative, so it matches no class.
        is_label = labels[:, None] == torch.arange(len(self.labels), device=labels.device)
        loss = -torch.where(is_label, scores.log_softmax(1), 0.0).sum()
        return Sums(loss, (labels >= 0).sum(), {"accuracy": (scores.argmax(1) == labels).sum()})
