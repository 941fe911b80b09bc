"""Rotary position embeddings, with the `linear`, `llama3` and `yarn` scalings."""

import math
from typing import Any

import torch
from torch import Tensor

from titanlite.models.architecture import Architecture


def rope_frequencies(model: Architecture) -> tuple[Tensor, float]:
    """Radians per position for each pair of a head's dimensions, and a factor on cos and sin."""
    pairs = torch.arange(0, model.head_dim, 2, dtype=torch.float32, device="cpu")
    plain = 1.0 / model.rope_theta ** (pairs / model.head_dim)
    if (scaling := model.rope_scaling) is None:
        return plain, 1.0

    # Each scaling slows the frequencies by `factor`; they differ in how much of the original
    # frequency each pair keeps.
    context = scaling.get("original_max_position_embeddings") or model.max_position_embeddings
    kept, amplitude = torch.zeros_like(plain), 1.0
    if scaling["rope_type"] == "llama3":
        turns = context * plain / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
    elif scaling["rope_type"] == "yarn":
        low, high = _yarn_range(model, scaling, context)
        kept = 1 - ((pairs / 2 - low) / (high - low or 0.001)).clamp(0, 1)
        amplitude = scaling.get("attention_factor") or _yarn_amplitude(scaling)
    return plain / scaling["factor"] * (1 - kept) + plain * kept, amplitude


def _yarn_range(model: Architecture, scaling: dict[str, Any], context: int) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times over the original context."""
    low, high = (
        model.head_dim / 2 * math.log(context / (2 * math.pi * turns), model.rope_theta)
        for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, model.head_dim - 1)


def _yarn_amplitude(scaling: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth


def rotation(positions: Tensor, frequencies: Tensor, amplitude: float) -> tuple[Tensor, Tensor]:
    """Float32 cos and sin, `[tokens, 1, head size]`. The sign of the rotation is in sin."""
    angles = positions.float()[:, None, None] * frequencies
    cos, sin = angles.cos() * amplitude, angles.sin() * amplitude
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
