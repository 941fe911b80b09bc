"""ORPO (arXiv:2403.07691): fine-tuning on the chosen answer, plus a term for its log-odds ratio.

The first term covers only the answer. TRL's includes the prompt.
"""

from dataclasses import dataclass

import torch.nn.functional as F

from titanlite.models.decoder import Head
from titanlite.objectives.base import Objective, Sums
from titanlite.objectives.pair_metrics import pair_metrics
from titanlite.objectives.targets import Targets

# An answer with probability 1, and padding, would have infinite odds.
HIGHEST_LOG_PROB = -1e-7


@dataclass
class Orpo(Objective):
    beta: float

    unit = "pairs"

    def __call__(self, head: Head, targets: Targets) -> Sums:
        tokens = head.log_probs(targets.labels)
        means = targets.per_example(tokens.log_probs) / targets.lengths  # [pairs, 2]
        log_odds = means - (-means.clamp(max=HIGHEST_LOG_PROB).expm1()).log()
        gaps = log_odds[:, 0] - log_odds[:, 1]
        nll, ratio = targets.total(-means[:, 0]), targets.total(F.logsigmoid(gaps))
        metrics = pair_metrics(targets, tokens, means, self.beta * means)
        metrics |= {
            "nll_loss": nll,
            "log_odds_ratio": ratio,
            "log_odds_chosen": targets.total(gaps),
        }
        return Sums(nll - self.beta * ratio, targets.real.sum(), metrics)
