"""`titanlite train` on the null GPU. A feature that has a GPU path adds a line to `CASES`.

$NULL_GPU_CHECKOUT runs these tests against another checkout of titanlite.
"""

import json
import os
import random
import re
from dataclasses import dataclass

import pytest

from tests.null_gpu import launch
from tests.null_gpu.build import has_cuda_build

pytestmark = pytest.mark.skipif(not has_cuda_build(), reason="torch is not a CUDA build")

JOB = """
[model]
name = "qwen3"
flavor = "8B"

[training]
dataset = "tokens.jsonl"
seq_len = {seq_len}
global_batch_size = {batch}
steps = 4

[data]
shuffle = false

[checkpoint]
enable = false
"""


# Examples of one length can take cuDNN's attention, and uneven ones take flex attention.
EVEN, UNEVEN = (512,), (400, 624)


@dataclass(frozen=True)
class Case:
    card: str
    overrides: str
    ranks: int = 1
    seq_len: int = 8192
    batch: int = 2
    examples: tuple[tuple[int, ...], ...] = (EVEN,)
    """For each step in turn, the lengths of the examples that fill its sequences."""


LLAMA = "--model.name llama3"
LAYERS = "--model.config.num_hidden_layers"
FLOAT8 = "--model.converters float8"
RECOMPUTE = "--activation_checkpoint.mode"
REPLICATE = "--parallelism.data_parallel_replicate_degree"
SHARD = "--parallelism.data_parallel_shard_degree"
TP = "--parallelism.tensor_parallel_degree"

# Cases on one card share compiled kernels if their micro-batches and widths are the same.
CASES = {
    "lora-held-to-24-gib": Case("H100", "--lora.rank 64 --job.memory_gib 24"),
    "lora-float8-no-recomputation": Case("H100", f"--lora.rank 64 {FLOAT8} {RECOMPUTE} none"),
    "pretraining-long-and-short-documents": Case(
        "H100", f"{LLAMA} {LAYERS} 8", batch=4, examples=((8192,), UNEVEN, EVEN)
    ),
    "tp-float8-full-recomputation": Case(
        "H100", f"{LLAMA} {LAYERS} 16 {SHARD} 2 {TP} 4 {FLOAT8} {RECOMPUTE} full", ranks=8
    ),
    "hsdp-muon-every-second-block": Case(
        "A100",
        f"{LLAMA} {LAYERS} 16 {REPLICATE} 2 {SHARD} 8 --optimizer.name Muon {RECOMPUTE} selective "
        "--activation_checkpoint.selective_ac_option 2 --training.local_batch_size 1",
        ranks=16,
        batch=32,
    ),
    "fsdp-lora-on-small-cards": Case("4090", f"--lora.rank 16 {SHARD} 2", 2, seq_len=2048, batch=8),
    "replicas-new-tokens-on-small-cards": Case(
        "4090", "--lora.rank 16 --lora.token_ids [1,2]", 2, seq_len=2048, batch=8
    ),
    "float32": Case("T4", "--model.flavor 0.6B", seq_len=2048, examples=(UNEVEN,)),
}


def titanlite(command, folder, *words, **machine):
    report = launch.run(
        ["-m", "titanlite", command, "job.toml", *words],
        cwd=folder,
        checkout=os.environ.get("NULL_GPU_CHECKOUT"),
        **machine,
    )
    assert report.status == 0, report.output[-4000:]
    return report


def write_job(folder, case):
    (folder / "job.toml").write_text(JOB.format(seq_len=case.seq_len, batch=case.batch))
    with (folder / "tokens.jsonl").open("w") as rows:
        for lengths in (case.examples * 4)[:4]:
            lines = "".join(json.dumps({"input_ids": [1] * length}) + "\n" for length in lengths)
            rows.write(lines * (case.batch * case.seq_len // sum(lengths)))


def planned_memory(folder, case):
    words = [*case.overrides.split(), "--json", "--nodes", str(-(-case.ranks // 8))]
    output = titanlite("plan", folder, *words, card=case.card, ranks=case.ranks).output
    return json.loads(output.splitlines()[-1])["memory"]


def assert_steady(steps):
    found = [{name: step[name] for name in ("waits", "retries", "graphs")} for step in steps]
    assert found and found == [{"waits": 0, "retries": 0, "graphs": 0}] * len(steps)


def assert_peak_is_near(report, parts):
    """`parts` are the plan's. The one named `cached` is reserved, but holds no tensor."""
    estimate = sum(parts.values())
    allocated, reserved = report.total["allocated_gib"], report.total["reserved_gib"]
    print(f"estimated {estimate:.2f}, allocated {allocated:.2f}, reserved {reserved:.2f} GiB")
    assert allocated == pytest.approx(estimate - parts.get("cached", 0), rel=0.05)
    assert reserved == pytest.approx(estimate, rel=0.05)


@pytest.mark.parametrize("name", CASES)
def test_a_job_runs_steadily_in_the_memory_that_was_planned(name, tmp_path):
    case = CASES[name]
    write_job(tmp_path, case)
    report = titanlite("train", tmp_path, *case.overrides.split(), card=case.card, ranks=case.ranks)
    assert_peak_is_near(report, planned_memory(tmp_path, case))
    assert_steady(report.steps[1:])


def test_dpo_with_lora_on_qwen3_8b_runs_steadily_in_24_gib(tmp_path):
    (tmp_path / "job.toml").write_text(JOB.format(seq_len=4096, batch=4))
    draw = random.Random(0)
    with (tmp_path / "pairs.jsonl").open("w") as rows:
        for number in range(60):  # The byte tokenizer makes a token of each letter.
            longest = 1000 if number % 2 else 500
            texts = ("".join(draw.choices("abc", k=draw.randint(400, longest))) for _ in range(3))
            rows.write(json.dumps(dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))))
            rows.write("\n")
    overrides = "--training.dataset pairs.jsonl --model.hf_assets_path bytes --lora.rank 16"
    report = titanlite("train", tmp_path, *overrides.split(), card="4090")
    assert "Trying one of" not in report.output
    assert_peak_is_near(report, planned_memory(tmp_path, Case("4090", overrides)))
    assert report.total["reserved_gib"] < 24
    assert_steady(report.steps[1:])


def test_examples_that_share_a_long_start_need_no_wait_and_no_new_graph(tmp_path):
    (tmp_path / "job.toml").write_text(JOB.format(seq_len=4096, batch=4))
    draw = random.Random(0)
    with (tmp_path / "tokens.jsonl").open("w") as rows:
        for _ in range(100):
            own = draw.choices(range(2, 1000), k=draw.randint(10, 400))
            row = {"input_ids": [1] * 700 + own, "labels": [-100] * 700 + own}
            rows.write(json.dumps(row) + "\n")
    report = titanlite("train", tmp_path, "--lora.rank=16", card="4090")
    assert_steady(report.steps[1:])
    words = ["--lora.rank=16", "--data.share_prefixes=false", "--job.restart"]
    unshared = titanlite("train", tmp_path, *words, card="4090")
    assert report.steps[-1]["launches"] < 0.75 * unshared.steps[-1]["launches"]


def test_a_run_goes_on_with_a_smaller_plan_when_another_program_holds_memory(tmp_path):
    case = Case("4090", "--lora.rank 16", seq_len=2048)
    write_job(tmp_path, case)
    # A second copy of the model would not fit, so the first must really have been freed.
    report = titanlite("train", tmp_path, *case.overrides.split(), card=case.card, taken_mib=3500)
    smaller = re.findall(r"Trying one of ([\d.]+) GiB", report.output)
    assert smaller, report.output
    assert_peak_is_near(report, {"all": float(smaller[-1])})
    assert_steady(report.steps[-2:])


FINE_TUNING = """
[model]
pretrained = "HuggingFaceTB/SmolLM2-135M-Instruct"

[training]
dataset = "rows.jsonl"

[data]
prompt = "{{ instruction }}{% if context %}\\n\\n{{ context }}{% endif %}"
response = "{{ response }}"

[validation]
holdout = 0.05
"""


def write_instructions(path):
    """Rows with Dolly's columns, of uneven lengths, a third of which have a context."""
    with path.open("w") as rows:
        for number in range(300):
            counted = ", ".join(map(str, range(number % 60 + 1)))
            context = f"The numbers to use are {counted}." if number % 3 == 0 else ""
            row = {"instruction": f"Count up, as in task {number}.", "context": context}
            rows.write(json.dumps(row | {"response": counted, "category": "open_qa"}) + "\n")


@pytest.mark.parametrize(
    ("words", "exported"),
    [([], "export/model.safetensors"), (["--lora.rank=16"], "adapter/adapter_model.safetensors")],
    ids=["full", "lora"],
)
def test_a_real_model_is_fine_tuned_validated_resumed_and_exported(tmp_path, words, exported):
    (tmp_path / "job.toml").write_text(FINE_TUNING)
    write_instructions(tmp_path / "rows.jsonl")
    run = tmp_path / "outputs" / "job"

    def metrics():
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    first = titanlite("train", tmp_path, *words, card="4090")
    before = metrics()
    validated = {line["step"] for line in before if "validation_loss" in line}
    assert {0, before[-1]["step"]} <= validated
    assert_steady([s for n, s in enumerate(first.steps, 1) if n > 1 and n not in validated])
    assert not any(step["graphs"] for step in first.steps[1:])
    first_export = (run / exported).stat().st_mtime_ns

    resumed = titanlite("train", tmp_path, *words, "--training.epochs=1.2", card="4090")
    after = metrics()
    assert after[: len(before)] == before
    assert len(resumed.steps) + 1 == after[-1]["step"] - before[-1]["step"]
    assert (run / "checkpoint" / f"step-{after[-1]['step']}").is_dir()
    assert (run / exported).stat().st_mtime_ns > first_export
