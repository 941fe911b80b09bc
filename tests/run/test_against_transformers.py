"""The whole run, on packed sequences, against Transformers and AdamW on each example alone."""

import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import FAMILIES, metrics, reference_model, tiny_job, trained, write_examples
from titanlite.cli import main
from titanlite.data.corpus import open_corpus
from titanlite.train import train


def steps_of(job, rows):
    """For each step, the file's rows that were packed into it."""
    by_ids = {tuple(row["input_ids"]): row for row in rows}
    batches = open_corpus(job, None, 101).batches(job.training.global_batch_size, 0, 1, None)
    for batch in itertools.islice(batches, job.training.steps):
        yield [
            by_ids[tuple(ids[examples == number])]
            for ids, examples in zip(batch.input_ids, batch.examples, strict=True)
            for number in np.unique(examples[examples >= 0])
        ]
    batches.close()


def summed_loss(model, row):
    logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
    return F.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum")


def assert_follows(model, job, rows, lines, weight_decay=0.1):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        weights, betas=(0.9, 0.95), eps=job.optimizer.eps, weight_decay=weight_decay
    )
    for line, examples in zip(lines, steps_of(job, rows), strict=True):
        count = sum(label != -100 for row in examples for label in row["labels"][1:])
        loss = sum(summed_loss(model, row) for row in examples) / count
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_the_steps_that_transformers_takes(tmp_path, family):
    model = reference_model(family, tmp_path / "model")
    rows = write_examples(tmp_path / "data.jsonl")

    assert_follows(model, tiny_job(tmp_path), rows, trained(tmp_path))

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "export")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    assert summed_loss(exported, rows[0]).item() == pytest.approx(
        summed_loss(model, rows[0]).item(), rel=1e-4
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2"])
def test_lora_takes_the_steps_that_peft_takes(tmp_path, family):
    model = reference_model(family, tmp_path / "model")
    rows = write_examples(tmp_path / "data.jsonl")
    targets = ["c_attn", "mlp.c_proj"] if family == "gpt2" else ["q_proj", "v_proj", "down_proj"]
    lora = {"rank": 4, "targets": ["embed_tokens", "lm_head", *targets]}
    trained(tmp_path, "start", lora=lora, optimizer={"lr": 0.0}, training={"steps": 1})
    start = PeftModel.from_pretrained(model, tmp_path / "start" / "adapter", is_trainable=True)

    assert_follows(start, tiny_job(tmp_path), rows, trained(tmp_path, lora=lora))


def test_smollm2_scores_as_in_transformers_before_and_after_training(tmp_path, samples, capsys):
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = AutoTokenizer.from_pretrained(name)
    lines = (samples / "data" / "c4.jsonl").read_text().splitlines()
    held = [line for line in lines if len(line) < 400][:2]
    (tmp_path / "held.jsonl").write_text("\n".join(held))

    def their_loss(model):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        ids = [[*tokenizer(json.loads(line)["text"]).input_ids, 0] for line in held]
        with torch.no_grad():
            total = sum(summed_loss(model, {"input_ids": i, "labels": i}) for i in ids)
        return total.item() / sum(len(i) - 1 for i in ids)

    job = tiny_job(
        tmp_path,
        model={"pretrained": name},
        training={
            "dataset": str(samples / "data" / "c4.jsonl"),
            "seq_len": 256,
            "global_batch_size": 1,
            "steps": 1,
        },
        optimizer={"lr": 1e-4},
        validation={"dataset": str(tmp_path / "held.jsonl")},
        checkpoint={"last_save_model_only": True},
    )
    assert train(job) == 0

    before, after = (line["validation_loss"] for line in metrics(tmp_path / "run"))
    assert before == pytest.approx(their_loss(name), abs=1e-4)
    assert after == pytest.approx(their_loss(tmp_path / "run" / "export"), abs=1e-4)
    assert abs(after - before) > 1e-3
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run" / "job.toml"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(after, abs=1e-6)
