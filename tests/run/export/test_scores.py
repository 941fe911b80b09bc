"""Exporting, continuing and asking a model with a score head, against Transformers and PEFT."""

import json
from pathlib import Path

import pytest
import tomli_w
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from tests.data.tokenizers.made import json_folder
from tests.run.export.tiny import command
from tests.tiny import reference_model, tiny_document, write_rows
from titanlite.config.load import load_job
from titanlite.errors import JobError
from titanlite.models.generate import scores
from titanlite.run.loading import load_for_inference
from titanlite.run.open_inputs import open_inputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXTS = ["a short one", "the class of an object is found first", "if"]
LABELS = ["loop", "name", "type"]


def save_base(family):
    """The tokenizer's only special token is its EOS, as GPT-2's is."""
    reference_model(family, "model", vocab_size=905, pad_token_id=None)
    folder = json_folder(Path("model"), adds_bos=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_job(name, **sections):
    rows = [{"text": f"case {n}", "label": LABELS[n % 3]} for n in range(12)]
    if name == "reward":
        rows = [{"prompt": f"case {n}", "chosen": " yes", "rejected": " no"} for n in range(12)]
    write_rows("data.jsonl", rows)
    sections["objective"] = {"name": name} | sections.get("objective", {})
    Path("job.toml").write_text(tomli_w.dumps(tiny_document(Path(), **sections)))


def printed(capsys, *words):
    capsys.readouterr()
    assert command("generate", *words) == 0
    return capsys.readouterr().out.splitlines()


def exported_models(lora):
    yield AutoModelForSequenceClassification.from_pretrained("run/export"), "run/export"
    if lora:
        config = AutoConfig.from_pretrained("run/adapter")
        base = AutoModelForSequenceClassification.from_pretrained("model", config=config)
        yield PeftModel.from_pretrained(base, "run/adapter"), "run/adapter"


def padded_scores(model, folder, texts):
    batch = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    return model(**batch).logits.detach()


def initial_scores(ids):
    inputs = open_inputs(load_job("job.toml"))
    return inputs.architecture.score_labels, scores(load_for_inference(inputs, None), ids)


@pytest.mark.parametrize(("family", "lora"), [("gpt2", {"rank": 2}), ("qwen2", {})])
def test_a_classifier_gives_the_same_probabilities_on_a_padded_batch(family, lora, capsys):
    save_base(family)
    write_job("classify", lora=lora)
    assert command("train") == 0
    Path("data.jsonl").unlink()  # The run has stored its labels.
    assert command("export", "--merge") == 0

    answers = [printed(capsys, "--prompt", text) for text in TEXTS]
    assert printed(capsys, "--row", json.dumps({"text": TEXTS[0]})) == answers[0]
    for model, folder in exported_models(lora):
        assert model.config.id2label == dict(enumerate(LABELS))
        rows = padded_scores(model, folder, TEXTS).softmax(1)
        for (predicted, *lines), theirs in zip(answers, rows, strict=True):
            ours = {label: float(share) for share, label in map(str.split, lines)}
            assert [ours[label] for label in LABELS] == pytest.approx(theirs.tolist(), abs=1e-4)
            assert predicted == LABELS[theirs.argmax()]


@pytest.mark.parametrize(("family", "lora"), [("gpt2", {}), ("llama3", {"rank": 2})])
def test_a_reward_is_read_at_the_eos_although_no_other_special_token_exists(family, lora, capsys):
    save_base(family)
    write_job("reward", lora=lora)
    assert command("train") == 0
    assert command("export", "--merge") == 0

    rows = [json.dumps({"prompt": text, "completion": " yes"}) for text in TEXTS]
    ours = [float(printed(capsys, "--row", row)[0]) for row in rows]
    for model, folder in exported_models(lora):
        theirs = padded_scores(model, folder, [f"{text} yes</s>" for text in TEXTS])
        assert ours == pytest.approx(theirs[:, 0].tolist(), abs=1e-4)


def classifier(labels):
    save_base("qwen2")
    names = {"id2label": dict(enumerate(labels))} if labels else {"num_labels": 3}
    return AutoModelForSequenceClassification.from_pretrained("model", **names)


def test_a_job_keeps_the_labels_of_its_classifier_and_their_weights():
    model, ids = classifier(["type", "loop", "name"]), [5, 6, 7]
    model.save_pretrained("model")
    theirs = model(torch.tensor([ids])).logits[0]

    write_job("classify")
    labels, ours = initial_scores(ids)
    assert labels == ["type", "loop", "name"]
    torch.testing.assert_close(ours, theirs)

    write_job("classify", objective={"labels": ["loop", "name", "new", "type"]})
    torch.testing.assert_close(initial_scores(ids)[1][[3, 0, 1]], theirs)

    write_job("next_token")
    with pytest.raises(JobError, match=r'has a score head.*objective.name = "classify"'):
        initial_scores(ids)


def test_a_job_continues_a_classifier_that_peft_saved():
    config = LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model, ids = get_peft_model(classifier(None), config), [5, 6, 7]
    model.save_pretrained("theirs")

    write_job("classify", lora={"adapter": "theirs"})
    labels, ours = initial_scores(ids)
    assert labels == LABELS
    torch.testing.assert_close(ours, model(torch.tensor([ids])).logits[0])
