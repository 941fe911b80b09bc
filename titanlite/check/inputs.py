"""The tiny model, adapter and data that the check's jobs train, written in the usual formats.

The weights are drawn larger than a real model's initial ones. Attention is then far from uniform,
so a wrong mask or position changes the result by much more than rounding does.
"""

import json
import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

SEQ_LEN = 384  # Three of flex attention's tiles, so some are skipped, some masked and some whole.
BATCH_SIZE, STEPS = 8, 2
VOCABULARY, WIDTH, FFN, LAYERS, RANK = 512, 128, 256, 2, 16
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 128  # The head size decides whether a kernel fits a GPU.
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": FFN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
}
PROJECTIONS = {
    "self_attn.q_proj": (HEADS * HEAD_SIZE, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * HEAD_SIZE),
    "mlp.gate_proj": (FFN, WIDTH),
    "mlp.up_proj": (FFN, WIDTH),
    "mlp.down_proj": (WIDTH, FFN),
}
NORMS = {
    "input_layernorm": WIDTH,
    "post_attention_layernorm": WIDTH,
    "self_attn.q_norm": HEAD_SIZE,
    "self_attn.k_norm": HEAD_SIZE,
}


def write_inputs(folder: Path) -> None:
    """Write `model/`, `adapter/`, and `packed`, `whole` and `shared.jsonl` into `folder`."""
    _write_weights(folder)
    draw, sequences = random.Random(0), BATCH_SIZE * STEPS

    def tokens(count: int) -> list[int]:
        return [draw.randrange(VOCABULARY) for _ in range(count)]

    packed = []
    for _ in range(4 * sequences):
        ids = tokens(draw.choice([9, 40, 70, 130, 300]))
        prompt = len(ids) // 3
        packed.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    whole = [{"input_ids": tokens(SEQ_LEN)} for _ in range(sequences)]
    # A tree with two levels of branches, none of which starts at the edge of a tile.
    root = tokens(150)
    prefixes = [root + tokens(length) for length in (20, 120)]
    shared = []
    for _ in range(2 * sequences):
        ids = draw.choice(prefixes) + tokens(draw.choice([9, 40, 110]))
        shared.append({"input_ids": ids, "labels": [-100] * 140 + ids[140:]})
    for name, rows in {"packed": packed, "whole": whole, "shared": shared}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_weights(folder: Path) -> None:
    generator = torch.Generator().manual_seed(0)

    def matrix(outputs: int, inputs: int) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator) / inputs**0.5

    def norm(size: int) -> Tensor:
        return 1 + 0.1 * torch.randn(size, generator=generator)

    model = {
        "model.embed_tokens.weight": matrix(VOCABULARY, WIDTH),
        "model.norm.weight": norm(WIDTH),
        "lm_head.weight": matrix(VOCABULARY, WIDTH),
    }
    adapter = {}
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        model |= {f"{layer}.{name}.weight": norm(size) for name, size in NORMS.items()}
        for name, (outputs, inputs) in PROJECTIONS.items():
            model[f"{layer}.{name}.weight"] = matrix(outputs, inputs)
            # A new adapter's B is zero, which would leave A without a gradient in the first step.
            adapter[f"base_model.model.{layer}.{name}.lora_A.weight"] = matrix(RANK, inputs)
            adapter[f"base_model.model.{layer}.{name}.lora_B.weight"] = matrix(outputs, RANK) / 4
    targets = [name.partition(".")[2] for name in PROJECTIONS]
    lora = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    _save(folder / "model", "", CONFIG, model)
    _save(folder / "adapter", "adapter_", lora, adapter)


def _save(folder: Path, prefix: str, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    folder.mkdir()
    (folder / f"{prefix}config.json").write_text(json.dumps(config))
    save_file(weights, folder / f"{prefix}model.safetensors")
