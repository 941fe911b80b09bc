"""Qwen 3: Qwen 2 with a norm on each head's query and key, and by default no biases."""

from dataclasses import replace
from typing import ClassVar

from titanlite.models.families.qwen2 import Qwen2
from titanlite.models.layers import Attention, RMSNorm


class Qwen3(Qwen2):
    MODEL_TYPE = "qwen3"
    CLASS = "Qwen3ForCausalLM"
    DEFAULTS: ClassVar = Qwen2.DEFAULTS | {"head_dim": 128}

    def mixer(self, index: int) -> Attention:
        bias, norm = self.attention_bias, RMSNorm(self.head_dim, self.rms_norm_eps)
        return replace(super().mixer(index), qkv_bias=bias, output_bias=bias, head_norm=norm)
