import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.run.export.tiny import EVERY_TARGET, command, run, save_base, write_job
from titanlite.commands.generate import _print_as_they_come, _prompt_ids
from titanlite.config.load import load_job
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.models import generate
from titanlite.models.generate import Sampling
from titanlite.run.loading import load_for_inference
from titanlite.run.open_inputs import open_inputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def greedy(model, prompt, limit):
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False)
    return ids[0, len(prompt) :].tolist()


def answer(capsys, *words):
    capsys.readouterr()
    assert command("generate", *words) == 0
    return capsys.readouterr()


@pytest.mark.parametrize(
    "config",
    [
        {"family": "qwen3"},
        {"family": "mistral", "sliding_window": 5},
        {
            "family": "qwen2",
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
        },
    ],
)
def test_greedy_tokens_equal_transformers_past_windows_and_long_prompts(config, monkeypatch):
    monkeypatch.setattr(generate, "PROMPT_PIECE", 7)
    save_base(**config, initializer_range=0.3, eos_token_id=None)
    write_job()
    inputs = open_inputs(load_job("job.toml"))
    decoder, prompt = load_for_inference(inputs, None), list(range(50, 72))
    tokens = generate.generate(decoder, inputs.architecture.windows, prompt, [], Sampling())
    expected = greedy(AutoModelForCausalLM.from_pretrained("base"), prompt, 50)
    assert list(islice(tokens, 50)) == expected


def test_the_answer_is_pefts_and_the_merged_models_and_stops_at_its_end(capsys):
    save_base(tie_word_embeddings=True)
    write_job(lora={"rank": 16, "targets": EVERY_TARGET}, training={"steps": 40})
    run()
    Path("rows.jsonl").unlink()
    command("export", "--merge")
    text = answer(capsys, "--prompt", "3 and 3?").out
    assert text.startswith("It is ") and text.endswith(".\n")
    assert answer(capsys, "--row", '{"q": "3 and 3?"}').out == text

    tokenizer = AutoTokenizer.from_pretrained("run/adapter")
    for model in (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "run/adapter"),
        AutoModelForCausalLM.from_pretrained("run/export"),
    ):
        *ids, stop = greedy(model, tokenizer("3 and 3?").input_ids, 30)
        assert (tokenizer.decode(ids) + "\n", stop) == (text, tokenizer.eos_token_id)


def test_before_a_checkpoint_it_says_so_and_a_seed_repeats_a_sample(capsys):
    save_base()
    write_job()
    words = ["--prompt", "a", "--max-new-tokens", "12", "--temperature", "1"]
    first = answer(capsys, *words, "--seed", "1")
    assert "initial weights" in first.err and "--max-new-tokens 12" in first.err
    assert answer(capsys, *words, "--seed", "1").out == first.out
    assert answer(capsys, *words, "--seed", "2").out != first.out
    assert answer(capsys, *words, "--top-k", "1").out == answer(capsys, *words[:4]).out


def test_a_row_goes_through_the_set_of_a_mix_that_takes_it(capsys):
    save_base()
    mix = [{"dataset": "a.csv"}, {"dataset": "b.csv", "prompt": "{{ x }}!", "response": "{{ y }}"}]
    write_job(data={"mix": mix})
    words = ["--unset", "training.dataset", "--max-new-tokens", "8"]
    by_row = answer(capsys, *words, "--row", '{"x": 1.50}').out
    assert by_row == answer(capsys, *words, "--prompt", "1.50!").out
    assert command("generate", *words, "--row", '{"z": 1}') == 2


def test_a_model_trained_on_documents_continues_the_prompt_despite_its_chat_template(capsys):
    save_base(initializer_range=0.3)
    Path("base/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    write_job()
    Path("rows.jsonl").write_text(json.dumps({"text": "a document"}))
    words = ["--unset", "data", "--max-new-tokens", "8"]
    continued = answer(capsys, *words, "--row", '{"text": "Once"}').out
    assert answer(capsys, *words, "--prompt", "Once").out == continued
    Path("rows.jsonl").unlink()
    without_data = answer(capsys, *words, "--prompt", "Once")
    assert "taken as a user's message" in without_data.err and without_data.out != continued


@pytest.mark.parametrize("templates", [True, False])
def test_a_prompt_follows_the_system_message_that_training_had(templates):
    save_base()
    Path("base/chat_template.jinja").write_text(
        "{% if messages[0].role != 'system' %}system:Be helpful.{% endif %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    write_job(data={"system": "{{ system }}"})
    row = {"q": "a", "a": "b"} if templates else {"prompt": "a", "completion": "b"}
    systems = ["Rhyme.", "Route.", "Route."]
    Path("rows.jsonl").write_text("\n".join(json.dumps(row | {"system": s}) for s in systems))
    inputs = open_inputs(load_job("job.toml", [] if templates else ["--unset", "data"]))
    messages = [{"role": "system", "content": "Route."}, {"role": "user", "content": "Hi"}]
    expected = AutoTokenizer.from_pretrained("base").apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert _prompt_ids(inputs, "Hi", None) == expected["input_ids"]


@pytest.mark.parametrize("words", ["--row=[1]", "--top-p=2", "--temperature=nan", "--step=last"])
def test_a_bad_option_is_named(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("generate", words)
    assert f"argument {words.partition('=')[0]}" in capsys.readouterr().err


def test_samples_follow_transformers_distribution():
    logits = torch.tensor([1.0, 3.0, 2.5, -1.0, 2.0, 0.0, 1.8])
    scores = logits[None]
    for warp in (TemperatureLogitsWarper(1.5), TopKLogitsWarper(5), TopPLogitsWarper(0.8)):
        scores = warp(None, scores)
    generator = torch.Generator().manual_seed(0)
    picks = torch.tensor([Sampling(1.5, 5, 0.8).pick(logits, generator) for _ in range(4000)])
    shares = picks.bincount(minlength=7) / len(picks)
    assert torch.equal(shares > 0, scores[0].isfinite())
    torch.testing.assert_close(shares, scores[0].softmax(0), atol=0.025, rtol=0)


def test_a_character_of_several_tokens_is_printed_whole(capsys):
    tokenizer = load_tokenizer("bytes")
    _print_as_they_come(iter(tokenizer.encode("né 日本")), tokenizer.decode)
    assert capsys.readouterr().out == "né 日本\n"
