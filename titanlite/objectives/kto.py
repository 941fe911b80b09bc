"""KTO (arXiv:2402.01306): single answers that are marked good or bad.

An answer's reward is compared with an estimate of the KL divergence from the reference: the mean
log-ratio of the global batch's prompts, each followed by another row's answer. That mismatched
example is the second of each row.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from titanlite.models.decoder import Head
from titanlite.objectives.base import Mean, Objective, Sums
from titanlite.objectives.pair_metrics import entropy
from titanlite.objectives.targets import Targets


@dataclass
class Kto(Objective):
    beta: float
    desirable_weight: float
    undesirable_weight: float

    unit = "examples"
    uses_reference = True
    has_baseline = True

    def baseline(self, head: Head, targets: Targets) -> Mean:
        log_probs = targets.per_example(head.log_probs(targets.labels).log_probs)
        return Mean(targets.total(targets.log_ratios(log_probs)[:, 1]), targets.real.sum())

    def __call__(self, head: Head, targets: Targets) -> Sums:
        tokens = head.log_probs(targets.labels)
        log_probs = targets.per_example(tokens.log_probs)
        ratios, kl = targets.log_ratios(log_probs)[:, 0], targets.baseline.clamp(min=0)
        good, gains = targets.values > 0, self.beta * (ratios - kl)
        losses = torch.where(
            good,
            self.desirable_weight * torch.sigmoid(-gains),
            self.undesirable_weight * torch.sigmoid(gains),
        )
        rows = targets.real.sum()
        metrics = {"kl": Mean(kl * rows, rows), "entropy": entropy(targets, tokens)}
        for side, members in {"chosen": good.float(), "rejected": (~good).float()}.items():
            for name, values in {"rewards": self.beta * ratios, "logps": log_probs[:, 0]}.items():
                total = targets.total(values * members)
                metrics[f"{name}/{side}"] = Mean(total, targets.total(members))
        return Sums(targets.total(losses), rows, metrics)

    def derived_metrics(self, means: Mapping[str, float | None]) -> dict[str, float | None]:
        good, bad = means["rewards/chosen"], means["rewards/rejected"]
        return {"rewards/margins": None if good is None or bad is None else good - bad}
