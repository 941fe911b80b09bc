"""The work in a batch, counted as torchtitan does, less what is not done."""

import numpy as np

from titanlite.data.batch import IGNORE, PADDING, Batch
from titanlite.models.architecture import Architecture
from titanlite.models.architecture import EMBEDDING, HEAD
from titanlite.models.weight import Weight


class FlopCounter:
    """6 for each trained parameter and token, 4 for a frozen one; the head on trained tokens."""

    def __init__(self, model: Architecture, table: dict[str, Weight]) -> None:
        costs = {name: p.numel * (6 if p.trainable else 4) for name, p in table.items()}
        self.head = sum(cost for name, cost in costs.items() if name.startswith(HEAD))
        if model.tie_word_embeddings:
            self.head += costs[f"{EMBEDDING}.weight"]
        self.body = sum(c for name, c in costs.items() if not name.startswith((EMBEDDING, HEAD)))
        self.pair = 12 * model.num_attention_heads * model.head_dim
        self.windows = model.windows

    def __call__(self, batch: Batch) -> float:
        positions = batch.positions[batch.examples != PADDING]
        # torchtitan counts an example's whole square of scores: twice the causal triangle.
        pairs = sum(
            self.windows.count(window)
            * int((2 * np.minimum(positions, window - 1 if window else positions) + 1).sum())
            for window in set(self.windows)
        )
        trained = int((batch.labels != IGNORE).sum())
        return float(self.body * len(positions) + self.head * trained + self.pair * pairs)
