"""The role table: every parameter's shape, and how tensor parallelism splits it."""

import math
from dataclasses import dataclass

from titanlite.config.schema import PROJECTIONS, Lora
from titanlite.errors import JobError
from titanlite.models.architecture import Architecture

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
TOKEN_UPDATES = "token_updates"


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    split: int | None
    """The dimension that TP cuts: 0 for column and vocabulary roles, 1 for row, None for copies."""
    trainable: bool
    grain: int = 1
    """A cut falls only on a multiple of this: a head is never divided."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def copies(self, degree: int) -> int:
        """How many neighbouring TP ranks hold each part. Their gradients must be summed."""
        if self.split is None:
            return degree
        return max(1, degree // (self.shape[self.split] // self.grain))

    def part(self, rank: int, degree: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The offset and shape of one TP rank's part. Parts differ by one grain at most."""
        offset, shape = [0] * len(self.shape), list(self.shape)
        if self.split is not None:
            copies, grains = self.copies(degree), self.shape[self.split] // self.grain
            index, parts = rank // copies, degree // copies
            start, stop = index * grains // parts, (index + 1) * grains // parts
            offset[self.split], shape[self.split] = start * self.grain, (stop - start) * self.grain
        return tuple(offset), tuple(shape)


def parameters(model: Architecture, lora: Lora) -> dict[str, Parameter]:
    """Every parameter, under its Hugging Face name. A tied head has no weight of its own."""
    full = not lora.enabled
    width, ffn, head = model.hidden_size, model.intermediate_size, model.head_dim
    queries, keys = model.num_attention_heads * head, model.num_key_value_heads * head
    block = {
        "self_attn.q_proj": Parameter((queries, width), 0, full, head),
        "self_attn.k_proj": Parameter((keys, width), 0, full, head),
        "self_attn.v_proj": Parameter((keys, width), 0, full, head),
        "self_attn.o_proj": Parameter((width, queries), 1, full, head),
        "mlp.gate_proj": Parameter((ffn, width), 0, full),
        "mlp.up_proj": Parameter((ffn, width), 0, full),
        "mlp.down_proj": Parameter((width, ffn), 1, full),
        "input_layernorm": Parameter((width,), None, full),
        "post_attention_layernorm": Parameter((width,), None, full),
    }
    if model.qk_norm:
        block["self_attn.q_norm"] = block["self_attn.k_norm"] = Parameter((head,), None, full)
    vocabulary = Parameter((model.vocab_size, width), 0, full)
    modules = {EMBEDDING: vocabulary}
    for layer in range(model.num_hidden_layers):
        modules |= {f"model.layers.{layer}.{name}": weight for name, weight in block.items()}
    modules |= {"model.norm": Parameter((width,), None, full), HEAD: vocabulary}

    adapted = _adapted([name for name, weight in modules.items() if len(weight.shape) == 2], lora)
    table = {}
    for name, weight in modules.items():
        if not (name == HEAD and model.tie_word_embeddings):
            table[f"{name}.weight"] = weight
        if name.endswith(model.biased):
            split = 0 if weight.split == 0 else None
            table[f"{name}.bias"] = Parameter(weight.shape[:1], split, full, weight.grain)
        if name in adapted:
            table[f"{name}.lora_A"], table[f"{name}.lora_B"] = _adapter(name, weight, lora)
    for name in _updated_tables(model, adapted) if lora.enabled and lora.token_ids else ():
        table[f"{name}.{TOKEN_UPDATES}"] = Parameter((len(lora.token_ids), width), None, True)
    return table


def token_update_scale(width: int) -> float:
    """The factor on `token_updates`, which acts as a factor on their learning rate.

    An AdamW step raises a token's logit by about the learning rate times the model's width. At
    LoRA's default rate, a narrow model would need many hundreds of steps to write a new token.
    """
    return min(8.0, max(1.0, 4096 / width))


def is_target(module: str, target: str) -> bool:
    """As in PEFT, a target matches the end of a module's name."""
    return f".{module}".endswith(f".{target}")


def _updated_tables(model: Architecture, adapted: set[str]) -> list[str]:
    """The tables that get updates for `lora.token_ids`.

    PEFT cannot put both those and an adapter on one table, and the adapter can learn the tokens.
    A tied head shares the embedding's updates, so the embedding has none if the head is adapted.
    """
    tables = [name for name in (EMBEDDING, HEAD) if name not in adapted]
    if model.tie_word_embeddings:
        return [] if HEAD in adapted else tables[:1]
    return tables


def _adapter(name: str, weight: Parameter, lora: Lora) -> tuple[Parameter, Parameter]:
    """A `[rank, in]` and B `[out, rank]`. The half on the weight's split side is split with it."""
    assert lora.rank is not None
    (outputs, inputs), split = weight.shape, weight.split
    if name == EMBEDDING:
        outputs, inputs, split = inputs, outputs, 1
    return (
        Parameter((lora.rank, inputs), 1 if split == 1 else None, True, weight.grain),
        Parameter((outputs, lora.rank), 0 if split == 0 else None, True, weight.grain),
    )


def _adapted(modules: list[str], lora: Lora) -> set[str]:
    """The modules whose name ends with a target, as in PEFT."""
    if not lora.enabled:
        return set()
    adapted = set()
    for target in lora.targets or PROJECTIONS:
        matches = [name for name in modules if is_target(name, target)]
        if not matches:
            raise JobError(
                f"lora.targets has {target!r}, which matches no module. "
                f"Choose from {', '.join(PROJECTIONS)}, embed_tokens and lm_head."
            )
        adapted.update(matches)
    return adapted
