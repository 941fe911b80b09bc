"""Qwen 2 and 2.5: biases on the queries, keys and values, and a window in the later layers."""

from dataclasses import replace
from typing import ClassVar

from titanlite.models.architecture import Architecture
from titanlite.models.layers import Attention


class Qwen2(Architecture):
    MODEL_TYPE = "qwen2"
    CLASS = "Qwen2ForCausalLM"
    DEFAULTS: ClassVar = {
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_position_embeddings": 32768,
    }

    def mixer(self, index: int) -> Attention:
        slides = index >= self.max_window_layers
        if self.layer_types:
            slides = self.layer_types[index] == "sliding_attention"
        window = self.sliding_window if self.use_sliding_window and slides else None
        return replace(super().mixer(index), qkv_bias=True, window=window)
