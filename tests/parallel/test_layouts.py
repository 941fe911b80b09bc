"""Every layout, on real processes over gloo, against one process."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.objectives.rows import FILES, write_inputs
from tests.parallel.ranks import train_on_ranks
from tests.tiny import (
    curves,
    metrics,
    reference_model,
    related_examples,
    tiny_document,
    write_examples,
    write_rows,
)
from titanlite.cache import cache_root
from titanlite.config.load import job_from
from titanlite.config.schema import PROJECTIONS
from titanlite.train import train

LORA = {"rank": 3, "targets": [*PROJECTIONS, "embed_tokens", "lm_head"]}


def with_objective(name, **settings):
    return {
        "model": {"pretrained": "bytes", "hf_assets_path": "bytes"},
        "training": {"dataset": FILES.get(name, "pairs.jsonl")},
        "data": {} if name == "classify" else {"chat": False},
        "objective": {"name": name, **settings},
    }


# The vocabulary of 101 and the global batch of 5 divide by no degree, and TP 4 has 2 KV heads.
JOBS = {
    "full": {},
    "lora": {"lora": LORA},
    "biased": {"model": {"pretrained": "llama-biased"}},
    "scratch": {"model": {"pretrained": "random"}},
    "tokens": {"lora": {"rank": 3, "token_ids": [3, 50, 100]}},
    "shared": {"training": {"dataset": "related.jsonl", "global_batch_size": 12}},
    "muon": {"optimizer": {"name": "Muon"}},
    "muon-lora": {"optimizer": {"name": "Muon"}, "lora": LORA},
    "gpt2": {"model": {"pretrained": "gpt2-model"}},
    "gpt2-lora": {"model": {"pretrained": "gpt2-model"}, "lora": {"rank": 3}},
    "dpo": with_objective("dpo", loss_type=["sigmoid", "sft"]),
    "kto-lora": with_objective("kto") | {"lora": {"rank": 3}},
    "classify": with_objective("classify"),
    "reward": with_objective("reward"),
}
SELECTIVE = {"activation_checkpoint": {"mode": "selective", "selective_ac_option": "op"}}
FULL = {"activation_checkpoint": {"mode": "full"}}
COMPILED = {"compile": {"enable": True, "components": ["model"]}}

# The job; replicate, shard and TP degrees; and settings that must change nothing.
CASES = [
    *[(job, layout, {}) for job in ("full", "lora") for layout in [(4, 1, 1), (1, 1, 4)]],
    *[(job, layout, {}) for job in ("full", "lora") for layout in [(2, 2, 1), (2, 1, 2)]],
    ("full", (1, 4, 1), {"parallelism": {"fsdp_reshard_after_forward": "always"}}),
    ("lora", (1, 4, 1), {"parallelism": {"fsdp_reshard_after_forward": "never"}}),
    ("full", (1, 2, 2), SELECTIVE),
    ("lora", (1, 2, 2), FULL | COMPILED),
    ("biased", (1, 2, 2), {}),
    ("biased", (1, 1, 4), FULL),
    ("scratch", (1, 2, 2), {}),
    ("tokens", (1, 2, 2), {}),
    *[("shared", layout, {}) for layout in [(4, 1, 1), (2, 2, 1), (1, 2, 2)]],
    ("muon", (1, 2, 2), {}),
    ("muon", (1, 1, 4), {}),
    ("muon", (2, 2, 1), {}),
    ("muon-lora", (1, 4, 1), {}),
    *[
        (job, (1, 2, 2), {})
        for job in ("gpt2", "gpt2-lora", "dpo", "kto-lora", "classify", "reward")
    ],
    ("dpo", (4, 1, 1), {}),
]


def name_of(case):
    return "{}-{}x{}x{}".format(case[0], *case[1])


def document(folder, name, job, layout=(1, 1, 1), extra=None):
    sections = JOBS[job] | (extra or {})
    written = sections.pop("model", {})
    model = written.get("pretrained", "model")
    training = {"global_batch_size": 5, "local_batch_size": 1} | sections.pop("training", {})
    training["dataset"] = str(folder / training.get("dataset", "data.jsonl"))
    degrees = ("data_parallel_replicate", "data_parallel_shard", "tensor_parallel")
    parallelism = {f"{kind}_degree": n for kind, n in zip(degrees, layout, strict=True)}
    return tiny_document(
        folder,
        name,
        **sections | {"parallelism": parallelism | sections.get("parallelism", {})},
        model={"pretrained": None, "flavor": str(folder / "model" / "config.json")}
        if model == "random"
        else written | {"pretrained": str(folder / model)},
        training=training,
        validation={"holdout": 0.2, "freq": 2},
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    reference_model("qwen3", folder / "model")
    reference_model("llama-biased", folder / "llama-biased")
    reference_model("gpt2", folder / "gpt2-model")
    write_inputs(folder)
    write_examples(folder / "data.jsonl")
    write_rows(folder / "related.jsonl", related_examples(120, 40, seed=0))
    for job in JOBS:
        assert train(job_from(document(folder, job, job))) == 0
    documents = [document(folder, name_of(case), *case) for case in CASES]
    # One process's run is also resumed on four, which must then score the reference themselves.
    resumed = document(folder, "resumed", "dpo", (1, 4, 1))
    interrupted = document(folder, "resumed", "dpo", extra={"checkpoint": {"interval": 2}})
    assert train(job_from(interrupted)) == 0
    shutil.rmtree(folder / "resumed" / "checkpoint" / "step-3")
    shutil.rmtree(cache_root() / "reference")
    train_on_ranks(4, [resumed, *documents], folder)
    return folder


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_layout_matches_one_process(folder, case):
    alone, spread = folder / case[0], folder / name_of(case)
    assert curves(metrics(spread)) == pytest.approx(curves(metrics(alone)), abs=1e-4)
    assert metrics(spread)[-1]["tokens"] == metrics(alone)[-1]["tokens"]
    ours, theirs = (load_file(next(run.glob("*/*.safetensors"))) for run in (spread, alone))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_dpo_keeps_its_reference_when_it_resumes_under_another_layout(folder):
    resumed, unbroken = (curves(metrics(folder / name)) for name in ("resumed", "dpo"))
    assert resumed == pytest.approx(unbroken, abs=1e-4)
