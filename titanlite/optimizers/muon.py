"""The Muon optimizer, which orthogonalises the momentum of each matrix.

That needs the whole matrix, so under sharding each one is gathered to a single rank.
"""

import math

import torch
from torch import Tensor

from titanlite.config.resolved import Optimizer
from titanlite.kernels.matmul import sum_of_products
from titanlite.models.shard import Shard
from titanlite.optimizers.whole_tensors import WholeTensors

MOMENTUM = 0.95
# The quintic Newton-Schulz iteration of Jordan et al. (2024).
COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# The usual size of AdamW's updates (Liu et al., 2025). With it, AdamW's learning rates suit Muon.
UPDATE_RMS = 0.2


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values moved near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = COEFFICIENTS
    x = matrix / matrix.norm().clamp(min=1e-20)
    for _ in range(ITERATIONS):
        gram = sum_of_products([x], [x.T])
        polynomial = sum_of_products([gram], [gram]).mul_(c).add_(gram, alpha=b)
        x = sum_of_products([polynomial], [x]).add_(x, alpha=a)
    return x


class Muon:
    def __init__(self, settings: Optimizer, weights: dict[str, Shard]) -> None:
        self.weight_decay = settings.weight_decay
        self.state = {name: {"momentum": torch.zeros_like(w.local)} for name, w in weights.items()}
        self.whole = WholeTensors(weights)

    def step(
        self,
        weights: dict[str, Shard],
        grads: dict[str, Tensor],
        lr: float,
        divisor: Tensor,
        skip: Tensor,
        count: Tensor,
    ) -> None:
        """The arguments are those of `AdamW.step`. To skip, it zeroes the gradient and the rate,
        and does not decay the momentum."""
        decay, rate = torch.where(skip, 1.0, MOMENTUM), torch.where(skip, 0.0, lr)
        dtype = torch.float32 if skip.device.type == "cpu" else torch.bfloat16
        for names in self.whole.rounds:
            directions = {}
            for name in names:
                grad = torch.where(skip, 0.0, grads[name] / divisor)
                momentum = self.state[name]["momentum"].mul_(decay).add_(grad)
                directions[name] = grad.add_(momentum, alpha=MOMENTUM).to(dtype)  # Nesterov
            for name, update in self.whole.apply(orthogonalised, directions).items():
                size = UPDATE_RMS * math.sqrt(max(weights[name].shape))
                weight = weights[name].local.mul_(1 - rate * self.weight_decay)
                weight.addcmul_(update, rate, value=-size)
