"""GPT-2: LayerNorm, learned positions, a GELU feed-forward layer, biases and dropout.

Its checkpoints differ from our parameters in two ways. Each projection is a `Conv1D`, whose weight
is stored transposed. And `c_attn` holds all queries, then all keys, then all values, where we keep
each head's three together, so that tensor parallelism can cut the matrix between heads.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, model_validator

from titanlite.models.architecture import Architecture
from titanlite.models.layers import Activations, Attention, Layer, Linear
from titanlite.models.weight import ONES, ZEROS, Init, Weight

if TYPE_CHECKING:
    from torch import Tensor

    from titanlite.kernels.attention import Attend

Probability = Annotated[float, Field(ge=0, lt=1)]

# The parts of our parameters' names, and what a checkpoint calls them.
_NAMES = {
    "model": "transformer",
    "embed_tokens": "wte",
    "embed_positions": "wpe",
    "layers": "h",
    "input_layernorm": "ln_1",
    "self_attn": "attn",
    "qkv_proj": "c_attn",
    "o_proj": "c_proj",
    "post_attention_layernorm": "ln_2",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
    "norm": "ln_f",
}
_FUSED = ("qkv_proj.weight", "qkv_proj.bias", "qkv_proj.lora_B")


@dataclass(frozen=True)
class LayerNorm(Layer):
    width: int
    eps: float

    def parts(self) -> dict[str, Layer | Weight]:
        return {"weight": Weight((self.width,), ONES), "bias": Weight((self.width,), ZEROS)}

    def activations(self, tp: int) -> Activations:
        return Activations(normalized=self.width / tp)

    def forward(self, m: Any, x: "Tensor") -> "Tensor":
        from torch.nn.functional import layer_norm

        return layer_norm(x, x.shape[-1:], m.weight, m.bias, self.eps)


@dataclass(frozen=True)
class LearnedPositions(Layer):
    """Adds a vector for each position to the tokens' embeddings."""

    positions: int
    width: int
    std: float
    dropout: float

    def parts(self) -> dict[str, Layer | Weight]:
        return {"weight": Weight((self.positions, self.width), Init("normal", self.std))}

    def forward(self, m: Any, x: "Tensor", positions: "Tensor") -> "Tensor":
        from torch.nn.functional import embedding

        # Only padding counts past the table, because longer examples are refused.
        vectors = embedding(positions.clamp(max=self.positions - 1), m.weight)
        return m.dropout(x + m.tp.own_tokens(vectors), self.dropout)


@dataclass(frozen=True)
class FusedAttention(Attention):
    """Attention with one projection for queries, keys and values, and without RoPE."""

    dropout: float = 0.0
    """On the layer's output. There is none on the attention weights."""

    def parts(self) -> dict[str, Layer | Weight]:
        width, size = self.width, self.head_dim
        return {
            "qkv_proj": Linear(width, 3 * width, self.std, split=0, bias=True, grain=3 * size),
            "o_proj": Linear(width, width, self.output_std, split=1, bias=True, grain=size),
        }

    def activations(self, tp: int) -> Activations:
        own = self.width / tp
        inputs: dict[tuple[str, ...], float] = {("qkv_proj",): self.width, ("o_proj",): own}
        return Activations(inputs, results=4 * own, queries=own, keys=own, heads=self.heads / tp)

    def forward(
        self, m: Any, x: "Tensor", cos: "Tensor", sin: "Tensor", attend: "Attend"
    ) -> "Tensor":
        (fused,) = m.column_parallel(x, m.qkv_proj)
        q, k, v = fused.unflatten(1, (-1, 3, self.head_dim)).unbind(2)
        return m.dropout(m.row_parallel(attend(q, k, v).flatten(1), m.o_proj), self.dropout)


@dataclass(frozen=True)
class GeluMLP(Layer):
    width: int
    hidden: int
    std: float
    output_std: float
    dropout: float

    def parts(self) -> dict[str, Layer | Weight]:
        return {
            "up_proj": Linear(self.width, self.hidden, self.std, split=0, bias=True),
            "down_proj": Linear(self.hidden, self.width, self.output_std, split=1, bias=True),
        }

    def activations(self, tp: int) -> Activations:
        hidden = self.hidden / tp
        inputs: dict[tuple[str, ...], float] = {("up_proj",): self.width, ("down_proj",): hidden}
        return Activations(inputs, results=hidden, activated=hidden)

    def forward(self, m: Any, x: "Tensor") -> "Tensor":
        from torch.nn.functional import gelu

        (up,) = m.column_parallel(x, m.up_proj)
        return m.dropout(m.row_parallel(gelu(up, approximate="tanh"), m.down_proj), self.dropout)


class GPT2(Architecture):
    MODEL_TYPE = "gpt2"
    CLASS = "GPT2LMHeadModel"
    CONFIG_NAMES: ClassVar = {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
    }
    DEFAULTS: ClassVar = {
        "vocab_size": 50257,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
    }
    FIXED: ClassVar = {
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "quantization_config": None,
        "is_causal": True,
    }
    ATTENTION_DROPOUT = "attn_pdrop"
    TRANSPOSED_PROJECTIONS = True

    layer_norm_epsilon: Annotated[float, Field(gt=0, le=1)] = 1e-5
    embd_pdrop: Probability = 0.1
    resid_pdrop: Probability = 0.1
    attn_pdrop: Probability = 0.1

    @model_validator(mode="before")
    @classmethod
    def _with_derived_sizes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        width, heads = fields["hidden_size"], fields["num_attention_heads"]
        if not (isinstance(width, int) and isinstance(heads, int) and heads > 0):
            return fields  # Pydantic reports these.
        return fields | {
            "intermediate_size": fields.get("intermediate_size") or 4 * width,
            "num_key_value_heads": heads,
            "head_dim": width // heads,
        }

    def faults(self) -> Iterator[str]:
        if self.hidden_size % self.num_attention_heads:
            yield f"n_head = {self.num_attention_heads} must divide n_embd = {self.hidden_size}."

    def norm(self) -> Layer:
        return LayerNorm(self.hidden_size, self.layer_norm_epsilon)

    def position_embedding(self) -> Layer:
        table = self.max_position_embeddings, self.hidden_size, self.initializer_range
        return LearnedPositions(*table, self.embd_pdrop * self.uses_dropout)

    def mixer(self, index: int) -> Attention:
        heads = self.num_attention_heads, self.num_key_value_heads, self.head_dim
        stds, dropout = (self.initializer_range, self.output_std), self.resid_pdrop
        return FusedAttention(self.hidden_size, *heads, *stds, dropout=dropout * self.uses_dropout)

    def feed_forward(self, index: int) -> Layer:
        sizes = self.hidden_size, self.intermediate_size
        dropout = self.resid_pdrop * self.uses_dropout
        return GeluMLP(*sizes, self.initializer_range, self.output_std, dropout)

    def checkpoint_name(self, name: str) -> str:
        return ".".join(_NAMES.get(part, part) for part in name.split("."))

    def standard_key(self, key: str) -> str | None:
        """OpenAI's files leave out the prefix, and hold each layer's causal mask."""
        if key.endswith((".attn.bias", ".attn.masked_bias")):
            return None
        return re.sub(r"^(?=(wte|wpe|h|ln_f)\.)", "transformer.", key)

    def from_checkpoint(self, name: str, stored: Any) -> Any:
        if name.endswith("_proj.weight"):
            stored = stored[:].T
        if name.endswith(_FUSED):
            stored = _swap_groups(stored[:], 3, self.num_attention_heads)
        return stored

    def to_checkpoint(self, name: str, weight: "Tensor") -> "Tensor":
        if name.endswith(_FUSED):
            weight = _swap_groups(weight, self.num_attention_heads, 3)
        return weight.T.contiguous() if name.endswith("_proj.weight") else weight

    def to_config(self) -> dict[str, Any]:
        config = super().to_config()
        del config["num_key_value_heads"], config["head_dim"]
        return config


def _swap_groups(tensor: "Tensor", outer: int, inner: int) -> "Tensor":
    """Reorder the first dimension from `[outer, inner, rest]` to `[inner, outer, rest]`."""
    return tensor.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)
