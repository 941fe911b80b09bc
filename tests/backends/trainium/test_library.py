"""neuronx-distributed's own code on four CPU processes, against one process without XLA."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file

from tests.conftest import ROOT
from tests.objectives.rows import write_inputs
from tests.parallel import test_layouts
from tests.parallel.ranks import train_on_ranks
from tests.tiny import curves, metrics, reference_model, tiny_document, write_examples
from titanlite.config.load import job_from
from titanlite.config.schema import PROJECTIONS
from titanlite.train import train

pytestmark = pytest.mark.skipif(
    not (find_spec("torch_xla") and find_spec("neuronx_distributed")),
    reason="neuronx-distributed is not installed",
)

# A LoRA rank of 3, and 51 tokens of vocabulary, leave ZeRO-1's shards padded. Qwen3's vocabulary of
# 101 is cut unevenly, its embedding is tied, and under TP 4 two ranks hold each of its KV heads.
JOBS = {
    "llama": {},
    "qwen3-lora": {
        "lora": {"rank": 3, "targets": [*PROJECTIONS, "embed_tokens"]},
        "activation_checkpoint": {"mode": "full"},
    },
    "qwen3": {},
}
MATCHED = [("llama", 2), ("qwen3-lora", 2), ("qwen3", 4)]
CROSSED = [
    (job, *way) for job in ("llama", "qwen3-lora") for way in [("xla", "cpu"), ("cpu", "xla")]
]


def document(folder, name, job, device="cpu", tp=None, steps=4):
    return tiny_document(
        folder,
        name,
        **JOBS[job],
        job={"device": device},
        model={"pretrained": str(folder / job.partition("-")[0])},
        training={"steps": steps, "local_batch_size": 1, "mixed_precision_param": "float32"},
        lr_scheduler={"total_steps": 4, "warmup_steps": 1},
        parallelism={"tensor_parallel_degree": tp, "data_parallel_shard_degree": tp and 4 // tp},
        validation={"holdout": 0.2, "freq": 2},
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    reference_model("llama2", folder / "llama", vocab_size=102)
    reference_model("qwen3", folder / "qwen3")
    write_examples(folder / "data.jsonl", count=40)
    for job in JOBS:
        assert train(job_from(document(folder, f"{job}-alone", job))) == 0
    documents = [document(folder, f"{job}-xla", job, "xla", tp) for job, tp in MATCHED]
    for job, first, second in CROSSED:
        name = f"{job}-{first}-{second}"
        # On the CPU, the shard degree is FSDP2's.
        for device, steps in ((first, 2), (second, 4)):
            documents.append(
                document(folder, name, job, device, 2 if device == "xla" else 1, steps)
            )
    train_on_ranks(4, documents, folder, through=["tests.backends.trainium.over_gloo"])
    return folder


def assert_alike(run, reference, steps=4):
    assert [line["step"] for line in metrics(run)] == list(range(steps + 1))
    assert curves(metrics(run)) == pytest.approx(curves(metrics(reference)), abs=1e-4)
    ours, theirs = (load_file(next(one.glob("*/*.safetensors"))) for one in (run, reference))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("job", "tp"), MATCHED)
def test_tensor_parallelism_with_zero_1_matches_one_process(folder, job, tp):
    assert_alike(folder / f"{job}-xla", folder / f"{job}-alone")


@pytest.mark.parametrize(("job", "first", "second"), CROSSED)
def test_a_checkpoint_crosses_between_zero_1_and_fsdp2(folder, job, first, second):
    assert_alike(folder / f"{job}-{first}-{second}", folder / f"{job}-alone")


def test_gpt2_and_the_other_objectives_match_one_process(tmp_path):
    reference_model("gpt2", tmp_path / "gpt2-model")
    write_inputs(tmp_path)
    write_examples(tmp_path / "data.jsonl")
    jobs, on_xla = ("gpt2", "dpo", "kto-lora", "classify"), {"job": {"device": "xla"}}
    documents = [test_layouts.document(tmp_path, f"{j}-xla", j, (1, 2, 2), on_xla) for j in jobs]
    train_on_ranks(4, documents, tmp_path, through=["tests.backends.trainium.over_gloo"])
    for job in jobs:
        assert train(job_from(test_layouts.document(tmp_path, job, job))) == 0
        assert_alike(tmp_path / f"{job}-xla", tmp_path / job, steps=3)


def test_precompiling_finds_every_graph_and_all_ranks_have_the_same(tmp_path):
    """Ranks then share one compilation, and Neuron's runtime sees one program."""
    reference_model("llama2", tmp_path / "llama", vocab_size=102)
    write_examples(tmp_path / "data.jsonl", count=40)
    full = document(tmp_path, "run", "llama", "xla", tp=2, steps=6)
    full["training"] |= {"global_batch_size": 3, "mixed_precision_param": "bfloat16"}
    lora = full | JOBS["qwen3-lora"]
    lora["lora"] = lora["lora"] | {"dropout": 0.05}
    train_on_ranks(4, [full, lora], tmp_path, through=["tests.backends.trainium.traced"])
    for meeting in (tmp_path / "jobs-4.0", tmp_path / "jobs-4.1"):
        first, *others = (json.loads((meeting / f"graphs-{n}").read_text()) for n in range(4))
        assert others == [first] * 3
        assert set(first["training"]) <= set(first["precompiling"])
        assert len(first["training"]) > 6 * 3
        assert len(set(first["precompiling"])) <= 7
    assert not (tmp_path / "run").exists()


def test_flash_attention_gets_the_layouts_that_its_kernels_take():
    command = [
        sys.executable,
        "-m",
        "tests.backends.trainium.over_gloo",
        "tests.backends.trainium.flash_layouts",
    ]
    place = {"RANK": "0", "WORLD_SIZE": "1"}
    assert subprocess.run(command, cwd=ROOT, env=os.environ | place).returncode == 0
