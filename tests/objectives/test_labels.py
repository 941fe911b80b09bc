"""What `titanlite eval` says about labels, against the predictions of Transformers."""

import json
import random
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.objectives.rows import sections
from tests.tiny import trained, write_rows
from titanlite.cli import main
from titanlite.run.label_scores import summarize

LABELS = ["no", "not", "yes"]  # One is the start of another.


def test_a_model_that_always_predicts_one_class_is_shown_up():
    result = summarize(["a", "b", "unused"], [(0, 0)] * 9 + [(1, 0)])
    assert result["accuracy"] == result["majority"] == 0.9
    assert result["macro_f1"] == pytest.approx((18 / 19 + 0) / 2)
    assert result["per_class"]["a"] == pytest.approx(
        {"precision": 0.9, "recall": 1, "f1": 18 / 19, "support": 9}
    )


def classified(export, tokenizer):
    model = AutoModelForSequenceClassification.from_pretrained(export)
    return lambda ids: model.config.id2label[model(ids).logits.argmax().item()]


def generated(export, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(export)

    def predict(ids):
        new = model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
        answers = {label + tokenizer.eos_token: label for label in LABELS}
        return answers.get(tokenizer.decode(new), "(other)")

    return predict


@pytest.mark.parametrize("predictor", [classified, generated])
def test_the_confusion_matrix_holds_the_models_predictions(folder, capsys, predictor):
    draw = random.Random(0)
    rows = [
        {"text": "".join(draw.choices("defg", k=5)) + draw.choice(f"{n % 3}" * 4 + "012")}
        | {"label": LABELS[n % 3]}
        for n in range(120)
    ]
    write_rows(folder / "classes.jsonl", rows[:90])
    write_rows(folder / "held.jsonl", rows[90:])
    job = sections(folder, "classify", training={"steps": 24})
    job["validation"] = {"dataset": str(folder / "held.jsonl"), "freq": 100}
    if predictor is generated:
        job["objective"] = {"name": "next_token"}
        job["data"] = {"prompt": "{{ text }}", "response": "{{ label }}", "chat": False}
    last = trained(folder, **job)[-1]
    tokenizer = AutoTokenizer.from_pretrained(folder / "run" / "export")
    predict = predictor(folder / "run" / "export", tokenizer)
    expected = Counter(
        (row["label"], predict(torch.tensor([tokenizer(row["text"]).input_ids])))
        for row in rows[90:]
    )
    capsys.readouterr()

    assert main(["eval", str(folder / "run" / "job.toml"), "--json"]) == 0

    result = json.loads(capsys.readouterr().out)
    found = {
        (true, other): n for true, row in result["confusion"].items() for other, n in row.items()
    }
    assert +Counter(found) == expected
    assert len({predicted for _, predicted in expected}) > 1
    assert result["accuracy"] == pytest.approx(last["validation_accuracy"])
    assert result["majority"] == pytest.approx(1 / 3)
    assert main(["eval", str(folder / "run" / "job.toml")]) == 0
    assert "true \\ predicted" in capsys.readouterr().out
