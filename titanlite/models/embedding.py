"""The embedding table. Under tensor parallelism each rank holds a range of the vocabulary."""

import torch.nn.functional as F
from torch import Tensor

from titanlite.models.layers import Matrix, Scope


class Embedding(Matrix):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.tp = scope.tp
        offset, _ = scope.table[scope.prefix + "weight"].part(self.tp.rank, self.tp.degree)
        self.first_id = offset[0]

    def forward(self, input_ids: Tensor) -> Tensor:
        local = input_ids - self.first_id
        owned = local.clamp(0, len(self.weight) - 1)
        x = F.embedding(owned, self.weight)
        if self.lora_A is not None:
            x = x + F.embedding(owned, self.lora_A.T) * self.scale @ self.lora_B.T
        if self.tp.degree == 1:
            return x
        return self.tp.scatter(x * (owned == local)[:, None])
