"""The GPU's choices (flex attention, bucketed labels, late reads), rehearsed on the CPU.

Where there is a GPU, the real thing is compared with the CPU too.
"""

import json
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention

from tests.tiny import curves, trained
from titanlite.backends.device import Device
from titanlite.backends.gpu import Gpu
from titanlite.kernels import attention

SELECTIVE = {"mode": "selective", "selective_ac_option": "op"}


@pytest.fixture
def rehearse(monkeypatch):
    def start():
        for name in ("attention", "attends_to_trees", "runs_ahead", "scored_multiple"):
            monkeypatch.setattr(Device, name, getattr(Gpu, name))
        # Without Inductor, flex attention's reference kernels have a backward pass anywhere.
        monkeypatch.setattr(Device, "compiler", "aot_eager")
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
        monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
        torch._dynamo.reset()
        counters.clear()

    yield start
    attention._compile_flex.cache_clear()


@pytest.mark.parametrize("components", [["model", "loss"], ["loss"]], ids=["compiled", "eager"])
def test_flex_attention_under_selective_recomputation_takes_the_same_steps(
    folder, rehearse, components
):
    shared = {"lora": {"rank": 4}, "training": {"local_batch_size": 3, "steps": 5}}
    plain = trained(folder, "plain", **shared)
    rehearse()
    compile = {"enable": True, "components": components}
    lines = trained(folder, compile=compile, activation_checkpoint=SELECTIVE, **shared)
    assert curves(lines) == pytest.approx(curves(plain), rel=1e-5)
    assert counters["stats"]["unique_graphs"] == 2  # A block or flex, and the loss.


def test_rows_that_one_document_fills_take_plain_causal_attention(folder, rehearse, monkeypatch):
    (folder / "data.jsonl").write_text(json.dumps({"input_ids": list(range(100)) * 5}))
    half = {"training": {"mixed_precision_param": "bfloat16", "seq_len": 128}}
    plain = trained(folder, "plain", **half)
    rehearse()
    monkeypatch.delattr(attention.Flex, "__call__")
    lines = trained(folder, compile={"enable": True, "components": ["loss"]}, **half)
    assert curves(lines) == pytest.approx(curves(plain), rel=1e-2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("lora", [{}, {"rank": 8}], ids=["full", "lora"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 5e-2)])
def test_a_gpu_takes_the_steps_that_the_cpu_takes(folder, lora, precision, tolerance):
    plain = trained(folder, "plain", lora=lora)
    training = {"mixed_precision_param": precision}
    lines = trained(folder, lora=lora, job={"device": "cuda"}, training=training)
    assert curves(lines) == pytest.approx(curves(plain), rel=tolerance)
