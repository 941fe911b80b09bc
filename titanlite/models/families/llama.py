"""Llama 2 and 3, and the many models that use their config, such as SmolLM2."""

from collections.abc import Iterator
from dataclasses import replace

from titanlite.models.architecture import Architecture
from titanlite.models.layers import Attention, Layer, SwiGLU


class Llama(Architecture):
    MODEL_TYPE = "llama"
    CLASS = "LlamaForCausalLM"

    def mixer(self, index: int) -> Attention:
        bias = self.attention_bias
        return replace(super().mixer(index), qkv_bias=bias, output_bias=bias)

    def feed_forward(self, index: int) -> Layer:
        sizes = self.hidden_size, self.intermediate_size
        return SwiGLU(*sizes, self.initializer_range, self.output_std, self.mlp_bias)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.hidden_size % self.num_attention_heads:
            yield (
                "Transformers opens a Llama only if num_attention_heads = "
                f"{self.num_attention_heads} divides hidden_size = {self.hidden_size}."
            )
