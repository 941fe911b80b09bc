"""Mistral 7B: a Llama with one sliding window in every layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from titanlite.models.architecture import Architecture
from titanlite.models.layers import Attention


class Mistral(Architecture):
    MODEL_TYPE = "mistral"
    CLASS = "MistralForCausalLM"
    DEFAULTS: ClassVar = {
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "max_position_embeddings": 2**17,
    }

    def mixer(self, index: int) -> Attention:
        return replace(super().mixer(index), window=self.sliding_window)

    @classmethod
    def unsupported(cls, fields: dict[str, Any]) -> Iterator[str]:
        yield from super().unsupported(fields)
        if len({*map(str, fields.get("layer_types") or [])}) > 1:
            yield "Mistral with mixed layer_types"
