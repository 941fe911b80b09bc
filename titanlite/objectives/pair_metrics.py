"""The metrics that the objectives on preference pairs have in common, under TRL's names."""

from torch import Tensor

from titanlite.kernels.loss import TokenScores
from titanlite.objectives.base import Mean
from titanlite.objectives.targets import Targets


def pair_metrics(
    targets: Targets, tokens: TokenScores, log_probs: Tensor, rewards: Tensor
) -> dict[str, Tensor | Mean]:
    """`log_probs` and `rewards` are `[pairs, 2]`: the chosen answer, then the rejected one."""
    chosen, rejected = rewards.unbind(1)
    per_pair = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": (chosen > rejected).float(),
        "logps/chosen": log_probs[:, 0],
        "logps/rejected": log_probs[:, 1],
    }
    right, lengths = targets.per_example(tokens.correct), targets.lengths
    return {
        **{name: targets.total(values) for name, values in per_pair.items()},
        "entropy": entropy(targets, tokens),
        "mean_token_accuracy": Mean(right[:, 0].sum(), targets.total(lengths[:, 0])),
    }


def entropy(targets: Targets, tokens: TokenScores) -> Mean:
    trained = targets.labels >= 0
    return Mean((tokens.entropy * trained).sum(), trained.sum())
