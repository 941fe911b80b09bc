"""The layers that families are made of. Each declares its weights, its cost and its forward pass.

A layer is a frozen dataclass that holds no tensor, so `plan` can size a model without importing
torch. `modules.build` turns it into an `nn.Module` with one attribute for each of its `parts`, and
that module is the `m` of `forward`. Hidden states are flat: `[tokens, width]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from titanlite.models.weight import ONES, ZEROS, Init, Weight

if TYPE_CHECKING:
    from torch import Tensor

    from titanlite.kernels.attention import Attend


@dataclass(frozen=True)
class Activations:
    """The values that a layer makes for each token, on one TP rank."""

    inputs: dict[tuple[str, ...], float] = field(default_factory=dict)
    """For each group of projections that read one input, that input's width."""
    results: float = 0
    """The results of matmuls and of attention that the backward pass needs."""
    normalized: float = 0
    """The width of the norms' inputs."""
    activated: float = 0
    """The width of an activation function's output."""
    queries: float = 0
    """The width of attention's queries. Its FLOPs for a pair of tokens follow from this."""
    keys: float = 0
    heads: float = 0

    def __add__(self, other: "Activations") -> "Activations":
        sums = (getattr(self, f.name) + getattr(other, f.name) for f in fields(self)[1:])
        return Activations(self.inputs | other.inputs, *sums)


class Layer:
    def parts(self) -> "dict[str, Layer | Weight]":
        """Its weights and sublayers, by name. `Architecture.checkpoint_name` may rename them.

        By default they are the fields that hold a layer.
        """
        return {name: value for name, value in vars(self).items() if isinstance(value, Layer)}

    def activations(self, tp: int) -> Activations:
        """On each of `tp` tensor-parallel ranks. By default, the sum over its sublayers."""
        layers = (part for part in self.parts().values() if isinstance(part, Layer))
        return sum((layer.activations(tp) for layer in layers), Activations())

    def forward(self, *module_and_inputs: Any, **named: Any) -> "Tensor":
        raise NotImplementedError

    def walk(self, prefix: str = "") -> "Iterator[tuple[str, Layer | Weight]]":
        """Every sublayer and weight, at any depth, with its dotted name."""
        for name, part in self.parts().items():
            yield prefix + name, part
            if isinstance(part, Layer):
                yield from part.walk(f"{prefix}{name}.")


@dataclass(frozen=True)
class Group(Layer):
    """Named layers with no forward pass of their own, such as the list of blocks."""

    layers: dict[str, Layer]

    def parts(self) -> dict[str, Layer | Weight]:
        return {**self.layers}


@dataclass(frozen=True)
class Linear(Layer):
    """A projection, which LoRA may adapt. Call it through `m.column_parallel`, whose outputs are
    split over the TP ranks (`split = 0`), or `m.row_parallel`, whose inputs are (`split = 1`)."""

    inputs: int
    outputs: int
    std: float
    split: int
    bias: bool = False
    grain: int = 1

    @property
    def weight(self) -> Weight:
        shape, init = (self.outputs, self.inputs), Init("normal", self.std)
        return Weight(shape, init, self.split, self.grain, "hidden matrix")

    def parts(self) -> dict[str, Layer | Weight]:
        bias = Weight((self.outputs,), ZEROS, 0 if self.split == 0 else None, self.grain)
        return {"weight": self.weight, "bias": bias} if self.bias else {"weight": self.weight}


@dataclass(frozen=True)
class Table(Layer):
    """A vector for each token: the embedding or the head. TP splits the vocabulary."""

    tokens: int
    width: int
    std: float
    tied: bool = False
    """A tied head has no weight of its own. It borrows the embedding's, so nothing unties it."""

    @property
    def weight(self) -> Weight:
        return Weight((self.tokens, self.width), Init("normal", self.std), split=0)

    def parts(self) -> dict[str, Layer | Weight]:
        return {} if self.tied else {"weight": self.weight}


@dataclass(frozen=True)
class ScoreHead(Layer):
    """A classifier's or a reward model's head. It is small, so every TP rank has all of it."""

    labels: int
    width: int
    std: float

    def parts(self) -> dict[str, Layer | Weight]:
        return {"weight": Weight((self.labels, self.width), Init("normal", self.std))}


@dataclass(frozen=True)
class RMSNorm(Layer):
    width: int
    eps: float

    def parts(self) -> dict[str, Layer | Weight]:
        return {"weight": Weight((self.width,), ONES)}

    def activations(self, tp: int) -> Activations:
        return Activations(normalized=self.width / tp)  # Each rank has its share of the tokens.

    def forward(self, m: Any, x: "Tensor") -> "Tensor":
        from torch.nn.functional import rms_norm

        return rms_norm(x, x.shape[-1:], m.weight, self.eps)


@dataclass(frozen=True)
class Attention(Layer):
    """Grouped-query attention with rotary positions."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    std: float
    output_std: float
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: RMSNorm | None = None
    """A norm on each head's query and key."""
    window: int | None = None
    """How many tokens a token sees, itself included. With None it sees its whole example."""

    def parts(self) -> dict[str, Layer | Weight]:
        width, size = self.width, self.head_dim
        queries, keys = self.heads * size, self.kv_heads * size
        parts: dict[str, Layer | Weight] = {
            name: Linear(width, outputs, self.std, 0, self.qkv_bias, size)
            for name, outputs in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys))
        }
        parts["o_proj"] = Linear(queries, width, self.output_std, 1, self.output_bias, size)
        if self.head_norm:
            parts |= {"q_norm": self.head_norm, "k_norm": self.head_norm}
        return parts

    def activations(self, tp: int) -> Activations:
        # With fewer KV heads than ranks, each rank has a copy of one.
        queries, keys = self.heads / tp * self.head_dim, max(self.kv_heads / tp, 1) * self.head_dim
        return Activations(
            inputs={("q_proj", "k_proj", "v_proj"): self.width, ("o_proj",): queries},
            results=2 * queries + 2 * keys,
            normalized=queries + keys if self.head_norm else 0,
            queries=queries,
            keys=keys,
            heads=self.heads / tp,
        )

    def forward(
        self, m: Any, x: "Tensor", cos: "Tensor", sin: "Tensor", attend: "Attend"
    ) -> "Tensor":
        projected = m.column_parallel(x, m.q_proj, m.k_proj, m.v_proj)
        q, k, v = [each.unflatten(1, (-1, self.head_dim)) for each in projected]
        if self.head_norm:
            q, k = m.q_norm(q), m.k_norm(k)
        out = attend(rotate(q, cos, sin), rotate(k, cos, sin), v)
        return m.row_parallel(out.flatten(1), m.o_proj)


def rotate(x: "Tensor", cos: "Tensor", sin: "Tensor") -> "Tensor":
    """Apply RoPE. Dimension `i` pairs with `i + head size / 2`, as in Hugging Face's weights."""
    return (x * cos).addcmul(x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)


@dataclass(frozen=True)
class SwiGLU(Layer):
    width: int
    hidden: int
    std: float
    output_std: float
    bias: bool = False

    def parts(self) -> dict[str, Layer | Weight]:
        up = Linear(self.width, self.hidden, self.std, 0, self.bias)
        down = Linear(self.hidden, self.width, self.output_std, 1, self.bias)
        return {"gate_proj": up, "up_proj": up, "down_proj": down}

    def activations(self, tp: int) -> Activations:
        hidden = self.hidden / tp
        inputs = {("gate_proj", "up_proj"): self.width, ("down_proj",): hidden}
        return Activations(inputs, results=2 * hidden, activated=hidden)

    def forward(self, m: Any, x: "Tensor") -> "Tensor":
        from torch.nn.functional import silu

        gate, up = m.column_parallel(x, m.gate_proj, m.up_proj)
        return m.row_parallel(silu(gate) * up, m.down_proj)


@dataclass(frozen=True)
class Block(Layer):
    """A mixer and a feed-forward layer, each after a norm and each added to the residual."""

    input_layernorm: Layer
    self_attn: Attention
    post_attention_layernorm: Layer
    mlp: Layer

    @property
    def window(self) -> int | None:
        return self.self_attn.window

    def forward(
        self,
        m: Any,
        x: "Tensor",
        cos: "Tensor",
        sin: "Tensor",
        attend: "Attend",
        wanted: "Tensor | None" = None,
    ) -> "Tensor":
        """With `wanted`, only those tokens' outputs are computed."""
        x = x + m.self_attn(m.input_layernorm(x), cos, sin, attend)
        if wanted is not None:
            x = x.index_select(0, wanted)
        return x + m.mlp(m.post_attention_layernorm(x))
