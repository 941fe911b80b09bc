"""The built-in sizes, as Hugging Face configs."""

from typing import Any

_SHAPE = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
)


def _size(base: dict[str, Any], *shape: int, **fields: Any) -> dict[str, Any]:
    return {**base, **dict(zip(_SHAPE, shape, strict=True)), **fields}


def _llama3_scaling(factor: float) -> dict[str, Any]:
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


_LLAMA = {
    "model_type": "llama",
    "vocab_size": 32000,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
}
_LLAMA3_1 = {
    **_LLAMA,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": _llama3_scaling(8.0),
}
_LLAMA3_2 = {**_LLAMA3_1, "rope_scaling": _llama3_scaling(32.0), "tie_word_embeddings": True}
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
}

DEBUG = "debugmodel"

# The numbers are the fields of `_SHAPE`: width, layers, heads, KV heads and the MLP's width.
SIZES: dict[str, dict[str, dict[str, Any]]] = {
    "llama2": {"7B": _size(_LLAMA, 4096, 32, 32, 32, 11008, max_position_embeddings=4096)},
    "llama3": {
        DEBUG: _size(_LLAMA, 256, 6, 16, 16, 768, vocab_size=2048, rope_theta=500000.0),
        "1B": _size(_LLAMA3_2, 2048, 16, 32, 8, 8192),
        "3B": _size(_LLAMA3_2, 3072, 28, 24, 8, 8192),
        "8B": _size(_LLAMA3_1, 4096, 32, 32, 8, 14336),
        "70B": _size(_LLAMA3_1, 8192, 80, 64, 8, 28672),
        "405B": _size(_LLAMA3_1, 16384, 126, 128, 8, 53248),
        # The size ladder of the ezpz project.
        "s": _size(_LLAMA, 768, 12, 12, 4, 2048),
        "m": _size(_LLAMA, 1024, 16, 16, 4, 2816),
        "l": _size(_LLAMA, 1536, 16, 16, 4, 4096),
        "xl": _size(_LLAMA, 2048, 24, 32, 8, 5632),
        "xxl": _size(_LLAMA, 4096, 32, 32, 8, 11008),
        "xxxl": _size(_LLAMA, 5120, 40, 40, 8, 13824),
        "agpt-2b": _size(_LLAMA, 2048, 12, 16, 4, 11008, vocab_size=256128, rope_theta=50000.0),
        "agpt-20b": _size(_LLAMA, 5120, 64, 40, 8, 14336, vocab_size=256128, rope_theta=500000.0),
    },
    "qwen3": {
        DEBUG: _size(_QWEN3, 256, 6, 8, 4, 768, vocab_size=2048, head_dim=32),
        "0.6B": _size(_QWEN3, 1024, 28, 16, 8, 3072, tie_word_embeddings=True),
        "1.7B": _size(_QWEN3, 2048, 28, 16, 8, 6144, tie_word_embeddings=True),
        "4B": _size(_QWEN3, 2560, 36, 32, 8, 9728, tie_word_embeddings=True),
        "8B": _size(_QWEN3, 4096, 36, 32, 8, 12288),
        "14B": _size(_QWEN3, 5120, 40, 40, 8, 17408),
        "32B": _size(_QWEN3, 5120, 64, 64, 8, 25600),
    },
}
