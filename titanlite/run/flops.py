"""A micro-batch's FLOPs, counted as torchtitan counts them, but without the work that we skip."""

from collections import Counter

import numpy as np

from titanlite.data.prefixes import Layout
from titanlite.models.architecture import EMBEDDING, HEAD, SCORE, Architecture
from titanlite.models.weight import Weight


class FlopCounter:
    """A token costs 6 FLOPs for each trained parameter and 4 for each frozen one. Only the trained
    tokens go through the head."""

    def __init__(self, model: Architecture, table: dict[str, Weight]) -> None:
        costs = {name: p.numel * (6 if p.trainable else 4) for name, p in table.items()}
        self.head = sum(cost for name, cost in costs.items() if name.startswith((HEAD, SCORE)))
        if model.tie_word_embeddings and not model.score_labels:
            self.head += costs[f"{EMBEDDING}.weight"]
        # A table that is only looked up, such as the embedding, takes no matmul.
        self.body = sum(
            costs[name]
            for name, weight in table.items()
            if weight.group == "hidden matrix" or len(weight.shape) == 1
        )
        # For each window, the FLOPs of one query and one key in all the blocks that have it.
        self.pair: Counter[int | None] = Counter()
        for block in model.blocks:
            self.pair[block.window] += round(12 * block.activations(1).queries)

    def __call__(self, layout: Layout) -> float:
        positions = layout.positions[layout.real]
        attention = 0
        for window, flops in self.pair.items():
            earlier = np.minimum(positions, window - 1) if window else positions
            # torchtitan counts an example's whole square of scores: twice the causal triangle.
            attention += flops * int((2 * earlier + 1).sum())
        return float(self.body * len(positions) + self.head * len(layout.scored) + attention)
