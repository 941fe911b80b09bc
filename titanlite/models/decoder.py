"""The one decoder: Llama 2 and 3, Qwen 2, 2.5 and 3, and Mistral, in Hugging Face's names.

It works on a flat run of tokens, `[tokens, width]`; positions and attention mark the examples.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.config.schema import Lora
from titanlite.kernels.attention import Attend
from titanlite.kernels.loss import CrossEntropy
from titanlite.kernels.matmul import sum_of_products
from titanlite.models.architecture import Architecture
from titanlite.models.embedding import Embedding, Table
from titanlite.models.layers import Matrix, Norm, Scope, columns, low_ranks, row
from titanlite.models.rope import rope_frequencies, rotate, rotation
from titanlite.parallel.roles import parameters
from titanlite.parallel.tensor import TensorParallel


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor
    positions: Tensor
    attentions: Sequence[Attend]
    """One for each layer."""
    scored: Tensor | None
    """The indices of the tokens that go through the head; None for all."""
    labels: Tensor
    """One for each scored token."""


class Attention(nn.Module):
    def __init__(self, model: Architecture, scope: Scope) -> None:
        super().__init__()
        self.tp, self.head_dim = scope.tp, model.head_dim
        self.q_proj = Matrix(scope / "q_proj")
        self.k_proj = Matrix(scope / "k_proj")
        self.v_proj = Matrix(scope / "v_proj")
        self.o_proj = Matrix(scope / "o_proj")
        self.q_norm = Norm(scope / "q_norm", model.rms_norm_eps) if model.qk_norm else nn.Identity()
        self.k_norm = Norm(scope / "k_norm", model.rms_norm_eps) if model.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        projected = columns(x, [self.q_proj, self.k_proj, self.v_proj], self.tp)
        q, k, v = [t.unflatten(1, (-1, self.head_dim)) for t in projected]
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        return row(attend(q, k, v).flatten(1), self.o_proj, self.tp)


class MLP(nn.Module):
    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.tp = scope.tp
        self.gate_proj = Matrix(scope / "gate_proj")
        self.up_proj = Matrix(scope / "up_proj")
        self.down_proj = Matrix(scope / "down_proj")

    def forward(self, x: Tensor) -> Tensor:
        gate, up = columns(x, [self.gate_proj, self.up_proj], self.tp)
        return row(F.silu(gate) * up, self.down_proj, self.tp)


class Block(nn.Module):
    def __init__(self, model: Architecture, scope: Scope) -> None:
        super().__init__()
        self.input_layernorm = Norm(scope / "input_layernorm", model.rms_norm_eps)
        self.self_attn = Attention(model, scope / "self_attn")
        self.post_attention_layernorm = Norm(scope / "post_attention_layernorm", model.rms_norm_eps)
        self.mlp = MLP(scope / "mlp")

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Backbone(nn.Module):
    def __init__(self, model: Architecture, scope: Scope) -> None:
        super().__init__()
        self.embed_tokens = Embedding(scope / "embed_tokens")
        self.layers = nn.ModuleList(
            Block(model, scope / "layers" / index) for index in range(model.num_hidden_layers)
        )
        self.norm = Norm(scope / "norm", model.rms_norm_eps)
        # Not a buffer, so that neither the meta device nor a cast to bfloat16 can touch it.
        self.frequencies, self.amplitude = rope_frequencies(model)

    def forward(self, input_ids: Tensor, positions: Tensor, attentions: Sequence[Attend]) -> Tensor:
        x = self.embed_tokens(input_ids)
        cos, sin = rotation(positions, self.frequencies, self.amplitude)
        for block, attend in zip(self.layers, attentions, strict=True):
            x = block(x, cos, sin, attend)
        return self.norm(x)


class Decoder(nn.Module):
    """Built on the meta device, with this TP rank's part of each weight."""

    def __init__(self, model: Architecture, lora: Lora, tp: TensorParallel) -> None:
        super().__init__()
        self.architecture, self.tp, self.table = model, tp, parameters(model, lora)
        scope = Scope(self.table, tp, lora)
        self.model = Backbone(model, scope / "model")
        self.lm_head = Table(scope / "lm_head")

    def allocate(self, device: torch.device) -> None:
        """Give the parameters memory, with no values yet."""
        self.to_empty(device=device)
        self.model.frequencies = self.model.frequencies.to(device)
        self.model.embed_tokens.place_token_ids(device)

    def forward(self, batch: MicroBatch, objective: CrossEntropy) -> tuple[Tensor, Tensor]:
        """The objective runs in here, while FSDP2 has the head gathered."""
        hidden = self.tp.gather(self.model(batch.input_ids, batch.positions, batch.attentions))
        if batch.scored is not None:
            hidden = hidden.index_select(0, batch.scored)
        first_id = self.model.embed_tokens.first_id
        return objective(*self._head(hidden), batch.labels, first_id, self.tp.stack)

    def logits(self, hidden: Tensor) -> Tensor:
        """Of `[tokens, width]` hidden states, without autograd, for generation."""
        inputs, weights = self._head(hidden)
        return sum_of_products(inputs, [weight.T for weight in weights])

    def _head(self, hidden: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The factors of the logits. A tied head borrows the embedding, so nothing can untie it."""
        embedding, head = self.model.embed_tokens, self.lm_head
        tied = self.architecture.tie_word_embeddings
        factors = [(hidden, embedding.weight if tied else head.weight)]
        # Thin factors go first: `sum_of_products` then adds them without a pass over the logits.
        if (adapter := low_ranks(hidden, [head])[0]) is not None:
            factors.insert(0, (adapter[0], adapter[1]))
        updates = head.token_updates
        if tied and updates is None:
            updates = embedding.token_updates
        if updates is not None:
            factors.insert(0, embedding.logit_factors(hidden, updates))
        return [x for x, _ in factors], [weight for _, weight in factors]
