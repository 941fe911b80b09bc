"""What every family's config has in common, and the decoder that it describes by default."""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from titanlite.models.layers import (
    Attention,
    Block,
    Group,
    Layer,
    Linear,
    RMSNorm,
    ScoreHead,
    SwiGLU,
    Table,
)

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
SCORE = "score"

# The upper limits are far above any published model's, so that only a mistake passes them.
Count = Annotated[int, Field(gt=0, le=2**12)]
Width = Annotated[int, Field(gt=0, le=2**20)]
Tokens = Annotated[int, Field(gt=0, le=2**31)]


class Architecture(BaseModel):
    """A `config.json`. A family in `families/` subclasses it, and overrides what differs.

    Fields that do not affect the computation are kept as they are, for the export.
    """

    model_config = ConfigDict(frozen=True, extra="allow", protected_namespaces=())

    MODEL_TYPE: ClassVar[str]
    CLASS: ClassVar[str]
    """The class that opens it in Transformers."""
    CONFIG_NAMES: ClassVar[dict[str, str]] = {}
    """The fields that this family's `config.json` names differently, each with our name for it."""
    DEFAULTS: ClassVar[dict[str, Any]] = {}
    """What Transformers assumes for a field that this family's config leaves out."""
    FIXED: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "attention_dropout": 0,
        "partial_rotary_factor": 1,
        "quantization_config": None,
        "dual_chunk_attention_config": None,
        "rope_interleaved": False,
        "use_mrope": False,
        "is_causal": True,
    }
    """Fields that would change the computation, each with the only value that is implemented."""
    ATTENTION_DROPOUT: ClassVar[str | None] = None
    """The field for dropout on the attention weights, if published configs turn it on.

    Flex attention has no such dropout, so no device applies it. A job that inherits it from a
    config is told so, and a job that asks for it in `[model.config]` is refused.
    """
    TRANSPOSED_PROJECTIONS: ClassVar[bool] = False
    """Whether checkpoints store projections as `[in, out]`, which PEFT calls `fan_in_fan_out`."""

    model_type: str
    vocab_size: Annotated[int, Field(gt=0, le=2**24)]
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    max_position_embeddings: Tokens = 2048
    rms_norm_eps: Annotated[float, Field(gt=0, le=1)] = 1e-6
    initializer_range: Annotated[float, Field(gt=0, le=10)] = 0.02
    rope_theta: Annotated[float, Field(gt=1, le=1e30)] = 10000.0
    rope_scaling: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Tokens | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    # These two are not fields of a `config.json`. The job's objective sets them.
    score_labels: list[str] | None = None
    """The names of the score head's outputs. With None, the model has a language head."""
    uses_dropout: bool = Field(True, exclude=True)

    def norm(self) -> Layer:
        return RMSNorm(self.hidden_size, self.rms_norm_eps)

    def position_embedding(self) -> Layer | None:
        """A layer that adds the positions to the embeddings, for a family without RoPE."""
        return None

    def mixer(self, index: int) -> Attention:
        heads = self.num_attention_heads, self.num_key_value_heads, self.head_dim
        return Attention(self.hidden_size, *heads, self.initializer_range, self.output_std)

    def feed_forward(self, index: int) -> Layer:
        sizes = self.hidden_size, self.intermediate_size
        return SwiGLU(*sizes, self.initializer_range, self.output_std)

    def block(self, index: int) -> Block:
        return Block(self.norm(), self.mixer(index), self.norm(), self.feed_forward(index))

    def checkpoint_name(self, name: str) -> str:
        """What Transformers calls one of our modules or parameters."""
        return name

    def standard_key(self, key: str) -> str | None:
        """A key of a weights file as `checkpoint_name` would spell it, or None for a buffer."""
        return None if key.endswith("rotary_emb.inv_freq") else key

    def from_checkpoint(self, name: str, stored: Any) -> Any:
        """The parameter `name` in our layout, to be indexed. `stored` is a safetensors slice.

        A family that must rearrange it reads all of it with `stored[:]`.
        """
        return stored

    def to_checkpoint(self, name: str, weight: "Tensor") -> "Tensor":
        """The inverse of `from_checkpoint`. Both also see LoRA's matrices."""
        return weight

    def faults(self) -> Iterator[str]:
        """Why the fields do not make a model that Transformers would open."""
        if self.num_attention_heads % self.num_key_value_heads:
            yield (
                f"num_key_value_heads = {self.num_key_value_heads} must divide "
                f"num_attention_heads = {self.num_attention_heads}. Set both in [model.config]."
            )
        if self.head_dim % 2:
            yield f"RoPE needs an even head_dim, not {self.head_dim}."
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            yield (
                f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} "
                "layers. Set model.config.layer_types."
            )

    @classmethod
    def unsupported(cls, fields: dict[str, Any]) -> Iterator[str]:
        """What a config asks for that this family does not implement."""
        for key, only in cls.FIXED.items():
            if key == "quantization_config" and fields.get(key) is not None:
                yield "a quantized base (quantization_config); start from the unquantized model"
            elif fields.get(key) not in (only, None):
                yield f"{key} = {fields[key]!r}"
        for name in fields.get("architectures") or []:
            if str(name).lower() not in (cls.CLASS.lower(), cls.scoring_class().lower()):
                yield f"the class {name} (it has {cls.CLASS} and {cls.scoring_class()})"
        if fields.get("problem_type") == "multi_label_classification":
            yield "several labels for one example (problem_type)"

    @property
    def learned_positions(self) -> int | None:
        """The most tokens that an example can have. With RoPE there is no such limit."""
        return self.max_position_embeddings if self.position_embedding() else None

    @property
    def output_std(self) -> float:
        """For the projections that add to the residual stream, which grows with their number."""
        return self.initializer_range / math.sqrt(2 * self.num_hidden_layers)

    @property
    def blocks(self) -> list[Block]:
        return [self.block(index) for index in range(self.num_hidden_layers)]

    @property
    def windows(self) -> list[int | None]:
        return [block.window for block in self.blocks]

    @property
    def projections(self) -> list[str]:
        """The names of the blocks' projections, which LoRA adapts by default."""
        parts = (part for block in self.blocks for part in block.walk())
        names = (self.checkpoint_name(name) for name, part in parts if isinstance(part, Linear))
        return list(dict.fromkeys(name.rpartition(".")[2] for name in names))

    def layers(self) -> Group:
        """The whole model."""
        table = self.vocab_size, self.hidden_size, self.initializer_range
        blocks = Group({str(index): block for index, block in enumerate(self.blocks)})
        embeddings: dict[str, Layer] = {"embed_tokens": Table(*table)}
        if positions := self.position_embedding():
            embeddings["embed_positions"] = positions
        backbone = Group(embeddings | {"layers": blocks, "norm": self.norm()})
        if self.score_labels:
            scores = len(self.score_labels), self.hidden_size, self.initializer_range
            return Group({"model": backbone, SCORE: ScoreHead(*scores)})
        return Group({"model": backbone, HEAD: Table(*table, self.tie_word_embeddings)})

    def to_config(self) -> dict[str, Any]:
        """The `config.json`, with RoPE in the spelling that Transformers 4 and 5 both read."""
        fields = self.model_dump(exclude_unset=True, exclude={"score_labels"})
        theirs = {ours: name for name, ours in self.CONFIG_NAMES.items()}
        config = {theirs.get(name, name): value for name, value in fields.items()}
        if not self.score_labels:
            return config | {"architectures": [self.CLASS]}
        for stale in ("num_labels", "_num_labels", "problem_type"):  # The labels decide these.
            config.pop(stale, None)
        return config | {
            "architectures": [self.scoring_class()],
            "id2label": {str(index): name for index, name in enumerate(self.score_labels)},
            "label2id": {name: index for index, name in enumerate(self.score_labels)},
        }

    @classmethod
    def scoring_class(cls) -> str:
        """The class that opens the model in Transformers when it has a score head."""
        return re.sub("ForCausalLM|LMHeadModel", "ForSequenceClassification", cls.CLASS)
