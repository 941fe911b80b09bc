"""The model that every family becomes: an embedding, the family's blocks, a norm and a head.

It works on a flat run of tokens, `[tokens, width]`. Positions and attention mark the examples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from titanlite.config.schema import Lora
from titanlite.kernels.attention import Attend
from titanlite.kernels.loss import CrossEntropy, TokenScores
from titanlite.kernels.matmul import sum_of_products
from titanlite.kernels.projection import Map, project
from titanlite.models.architecture import HEAD, SCORE, Architecture
from titanlite.models.embedding import Embedding, Table
from titanlite.models.modules import Matrix, Module, Scope
from titanlite.models.parameters import parameters
from titanlite.models.rope import rope_frequencies, rotation
from titanlite.models.tensor_parallel import TensorParallel

Result = TypeVar("Result")


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor
    positions: Tensor
    attentions: Sequence[Attend]
    """One for each block."""
    scored: Tensor | None
    """The indices of the tokens that go through the head; None for all."""
    labels: Tensor
    """For each scored token, the token that should follow it. A negative label is skipped."""
    last_block_scored_only: bool = False
    """Whether the last block computes its outputs only for the scored tokens."""


class Backbone(nn.Module):
    def __init__(self, model: Architecture, scope: Scope) -> None:
        super().__init__()
        self.embed_tokens = Embedding(scope / "embed_tokens")
        positions = model.position_embedding()
        self.embed_positions = Module(positions, scope / "embed_positions") if positions else None
        self.layers = nn.ModuleList(
            Module(block, scope / "layers" / index) for index, block in enumerate(model.blocks)
        )
        self.norm = Module(model.norm(), scope / "norm")
        # Not a buffer, so that neither the meta device nor a cast to bfloat16 can touch it.
        self.frequencies, self.amplitude = rope_frequencies(model)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        attentions: Sequence[Attend],
        wanted: Tensor | None = None,
    ) -> Tensor:
        """The last hidden states: of every token, or only of those with the indices `wanted`."""
        x = self.embed_tokens(input_ids)
        if self.embed_positions:
            x = self.embed_positions(x, positions)
        cos, sin = rotation(positions, self.frequencies, self.amplitude)
        for block, attend in zip(self.layers, attentions, strict=True):
            picks = wanted is not None and block is self.layers[-1]
            x = block(x, cos, sin, attend, wanted) if picks else block(x, cos, sin, attend)
        return self.norm(x)


class Decoder(nn.Module):
    """Built on the meta device, with this TP rank's part of each weight."""

    def __init__(self, model: Architecture, lora: Lora, tp: TensorParallel) -> None:
        super().__init__()
        self.architecture, self.tp, self.weights = model, tp, parameters(model, lora)
        scope = Scope(self.weights, tp, lora)
        self.model = Backbone(model, scope / "model")
        if model.score_labels:
            self.score = Matrix(scope / SCORE)
        else:
            self.lm_head = Table(scope / HEAD)

    def allocate(self, device: torch.device) -> None:
        """Give the parameters memory, with no values yet."""
        self.to_empty(device=device)
        self.model.frequencies = self.model.frequencies.to(device)
        self.model.embed_tokens.place_token_ids(device)

    def forward(
        self,
        batch: MicroBatch,
        objective: "Callable[[Head, MicroBatch], Result]",
        kernel: CrossEntropy,
    ) -> Result:
        """The objective is called in here, while FSDP2 has the head's weights gathered."""
        wanted = batch.scored if batch.last_block_scored_only else None
        hidden = self.model(batch.input_ids, batch.positions, batch.attentions, wanted)
        hidden = self.tp.gather(hidden)
        if batch.scored is not None and wanted is None:
            hidden = hidden.index_select(0, batch.scored)
        return objective(Head(self, hidden, kernel), batch)

    def scores(self, hidden: Tensor) -> Tensor:
        """The score head's outputs, `[tokens, labels]`, in float32."""
        scores = hidden.float() @ self.score.weight.float().T
        if self.tp.degree == 1:
            return scores
        # Every TP rank computes the same scores, and the ranks' gradients are then summed. So each
        # passes back only its share. The value stays exactly as it is.
        return scores.detach() + (scores - scores.detach()) / self.tp.degree

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits of `[tokens, width]` hidden states, without autograd, for generation."""
        inputs, weights = self.logit_factors(hidden)
        return sum_of_products(inputs, [weight.T for weight in weights])

    def logit_factors(self, hidden: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Inputs and weights such that the logits are `sum(input @ weight.T)`."""
        embedding, head = self.model.embed_tokens, self.lm_head
        tied = self.architecture.tie_word_embeddings
        factors = [(hidden, embedding.weight if tied else head.weight)]
        # Thin factors go first: `sum_of_products` then adds them without a pass over the logits.
        if head.lora_A is not None:
            dropped = head.after_dropout(hidden)
            (low,) = project(hidden if dropped is None else dropped, [Map(head.lora_A)])
            factors.insert(0, (low * head.scale, head.lora_B))
        updates = head.token_updates
        if tied and updates is None:
            updates = embedding.token_updates
        if updates is not None:
            factors.insert(0, embedding.logit_factors(hidden, updates))
        return [x for x, _ in factors], [weight for _, weight in factors]


@dataclass(frozen=True)
class Head:
    """What an objective can ask about a micro-batch's scored tokens. Full logits never exist.

    Every TP rank has all of the scored tokens, and gets the same results.
    """

    model: Decoder
    hidden: Tensor
    """The last hidden state of each scored token."""
    kernel: CrossEntropy

    def cross_entropy(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and for each token whether its label is the likeliest.

        This is the faster of the two, but the loss may only be added to other terms, not scaled.
        """
        return self.kernel(*self.model.logit_factors(self.hidden), labels, *self._vocabulary)

    def log_probs(self, labels: Tensor) -> TokenScores:
        """Each label's log-probability, of which the loss may be any function."""
        factors = self.model.logit_factors(self.hidden)
        return self.kernel.log_probs(*factors, labels, *self._vocabulary)

    def scores(self) -> Tensor:
        """The score head's outputs for each scored token: `[tokens, labels]`, in float32."""
        return self.model.scores(self.hidden)

    @property
    def _vocabulary(self) -> tuple[int, Callable[[Tensor], Tensor]]:
        return self.model.model.embed_tokens.first_id, self.model.tp.stack
