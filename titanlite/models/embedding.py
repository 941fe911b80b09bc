"""The two tables with a vector for each token: the embedding and the head.

Under tensor parallelism each rank holds a range of the vocabulary. Under LoRA the tables are
frozen, and `token_updates` holds what training adds to the vectors of `lora.token_ids`, before
`token_update_scale` is applied.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.kernels.lookup import lookup
from titanlite.models.modules import Matrix, Scope
from titanlite.models.parameters import token_update_scale

ALIGNMENT = 8  # A GPU's fast matmuls need every dimension to be a multiple of this.


class Table(Matrix):
    token_updates: Tensor | None

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.register_parameter("token_updates", scope.parameter("token_updates"))


class Embedding(Table):
    token_ids: Tensor

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.tp = scope.tp
        offset, _ = scope.weights[scope.prefix + "weight"].part(self.tp.rank, self.tp.degree)
        self.first_id = offset[0]
        # No token has the id -1, so the padding selects nothing.
        self._padded_ids = [*scope.lora.token_ids, *[-1] * (-len(scope.lora.token_ids) % ALIGNMENT)]

    def place_token_ids(self, device: torch.device) -> None:
        """They are a buffer, so that they follow the model to another device."""
        if self._padded_ids:
            ids = torch.tensor(self._padded_ids, device=device)
            self.register_buffer("token_ids", ids, persistent=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        local = input_ids - self.first_id
        owned = local.clamp(0, len(self.weight) - 1)
        x = lookup(self.weight, owned)
        if self.lora_A is not None:
            x = x + F.embedding(owned, self.lora_A.T) * self.scale @ self.lora_B.T
        if self.token_updates is not None:
            x = x + self._one_hot(input_ids, x.dtype) @ self._scaled_and_padded(self.token_updates)
        if self.tp.degree == 1:
            return x
        return self.tp.scatter(x * (owned == local)[:, None])

    def logit_factors(self, hidden: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
        """`(input, weight)`, whose `input @ weight.T` is what `updates` adds to this rank's logits.

        For a few tokens these are their extra logits, and a one-hot matrix that sends each to its
        place in the vocabulary. Neither is nearly as large as the table.
        """
        updates, size = self._scaled_and_padded(updates), len(self.weight)
        if len(updates) <= hidden.shape[1]:
            vocabulary = torch.arange(size, device=hidden.device) + self.first_id
            return hidden @ updates.T, self._one_hot(vocabulary, hidden.dtype)
        # With more tokens than the model is wide, a whole table of updates is the smaller.
        local = self.token_ids - self.first_id
        owned = local.clamp(0, size - 1)
        table = updates.new_zeros(size, hidden.shape[1])
        return hidden, table.index_add(0, owned, updates * (owned == local)[:, None])

    def _one_hot(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """`[ids, trained tokens]`, with a 1 where the two are the same token."""
        return (ids[:, None] == self.token_ids).to(dtype)

    def _scaled_and_padded(self, updates: Tensor) -> Tensor:
        updates = updates * token_update_scale(updates.shape[1])
        return F.pad(updates, (0, 0, 0, len(self._padded_ids) - len(updates)))
