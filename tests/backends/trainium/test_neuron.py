"""Our side of the neuron device, on a CPU. TorchNeuron itself runs only on its chips."""

import logging
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.tiny import curves, reference_model, trained, write_examples
from titanlite.kernels.attention import Masked


@pytest.mark.parametrize("isolate", [True, False])
def test_its_fixed_shapes_trace_whole_once_and_match_the_cpu(
    tmp_path, monkeypatch, caplog, isolate
):
    package = SimpleNamespace(get_fallback_ops=lambda: ["aten::x"], max_memory_allocated=lambda: 0)
    monkeypatch.setitem(sys.modules, "torch_neuronx", package)
    monkeypatch.delitem(sys.modules, "titanlite.backends.trainium.neuron", raising=False)
    from titanlite.backends.trainium.neuron import NeuronDevice

    class OnCpu(NeuronDevice):
        kind, compiler = "cpu", "aot_eager"

    reference_model("qwen3", tmp_path / "model")
    write_examples(tmp_path / "data.jsonl")
    sections = {
        "data": {"isolate_documents": isolate},
        "training": {"steps": 5, "global_batch_size": 3, "local_batch_size": 2},
    }
    expected = trained(tmp_path, "cpu", **sections)

    monkeypatch.setattr("titanlite.run.setup.open_device", OnCpu)
    monkeypatch.setattr(Masked, "BAND", 32)
    caplog.set_level(logging.INFO, "titanlite")
    torch._dynamo.reset()
    lines = trained(tmp_path, "neuron", **sections, compile={"enable": True})
    assert curves(lines) == pytest.approx(curves(expected), abs=1e-4)
    assert re.findall(r"(\w+ompiled) \d+ graph", caplog.text) == ["Compiled"]
    assert "ran on the host's CPU: aten::x" in caplog.text
