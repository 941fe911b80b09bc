import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.run.checkpoints.test_store import everything_in, files_limited_to
from tests.run.export.tiny import EVERY_TARGET, SHAPE, command, run, save_base, write_job
from titanlite.config.load import load_job
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.models.generate import CachedAttention
from titanlite.run.checkpoints.catalog import find
from titanlite.run.checkpoints.tensors import Reader
from titanlite.run.export import write
from titanlite.run.loading import load_for_inference
from titanlite.run.open_inputs import open_inputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(40, 90, 3)
RANDOM = {"name": "llama3", "flavor": "debugmodel", "config": SHAPE}


def latest():
    return find(Path("run/checkpoint"))


def our_logits():
    inputs = open_inputs(load_job("job.toml"))
    decoder = load_for_inference(inputs, latest())
    attentions = [CachedAttention(window) for window in inputs.architecture.windows]
    return decoder.logits(decoder.model(IDS, torch.arange(len(IDS)), attentions))


def opened(folder="run/export"):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_gives(model, logits):
    torch.testing.assert_close(model(IDS[None]).logits[0], logits, atol=2e-5, rtol=1e-4)


def read_json(path):
    return json.loads(Path(path).read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("family", "tied"), [("llama", True), ("qwen2", False), ("qwen3", True), ("mistral", False)]
)
def test_transformers_opens_the_export_and_gives_our_logits(family, tied):
    save_base(family=family, tie_word_embeddings=tied)
    write_job()
    assert run() == 0
    model = opened()
    assert_gives(model, our_logits())
    assert not torch.equal(model.lm_head.weight, opened("base").lm_head.weight)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_a_large_model_is_written_a_bounded_file_at_a_time(monkeypatch):
    monkeypatch.setattr(write, "FILE_BYTES", 40_000)
    write_job(model=RANDOM, checkpoint={"export_dtype": "float32"})
    run()
    files = sorted(Path("run/export").glob("*.safetensors"))
    assert len(files) > 2
    assert all(sum(t.nbytes for t in load_file(file).values()) <= 40_000 for file in files)
    assert files[0].stat().st_mode == Path("run/export/config.json").stat().st_mode
    assert_gives(opened(), our_logits())

    assert command("export", "--checkpoint.export_dtype", "float16") == 0
    monkeypatch.setattr(write, "FILE_BYTES", 2**30)
    assert command("export") == 0
    assert [path.name for path in Path("run").glob("export*/model*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("base", "asked", "expected"),
    [(torch.float16, None, "float16"), (None, None, "bfloat16"), (None, "float16", "float16")],
)
def test_the_export_has_the_bases_type_and_the_checkpoint_stays_float32(base, asked, expected):
    if base:
        save_base(dtype=base)
    write_job(model={} if base else RANDOM, checkpoint={"export_dtype": asked} if asked else {})
    run()
    masters, dtype = everything_in(latest()), getattr(torch, expected)
    for name, tensor in load_file("run/export/model.safetensors").items():
        master = masters[f"model.{name}"]
        assert tensor.dtype == dtype and torch.equal(tensor, master.to(dtype))
        assert not torch.equal(tensor.float(), master)
    assert opened().dtype == dtype


def test_a_weight_that_the_type_cannot_hold_is_an_error_and_the_old_export_stays(capsys):
    save_base()
    weights = load_file("base/model.safetensors")
    weights["model.embed_tokens.weight"][1, 0] = 1e6
    save_file(weights, "base/model.safetensors")
    write_job()
    run()
    before = contents("run/export")
    assert command("export", "--checkpoint.export_dtype", "float16") == 2
    assert "model.embed_tokens.weight reaches 1e+06" in capsys.readouterr().err
    assert contents("run/export") == before


def test_a_full_disk_leaves_the_old_export(capsys):
    write_job(model=RANDOM)
    run()
    before = contents("run/export")
    capsys.readouterr()
    with files_limited_to(20_000):
        assert command("export") == 1
    assert "Could not write" in capsys.readouterr().err
    assert contents("run/export") == before and not list(Path("run").glob(".*.partial"))


@pytest.mark.parametrize("name", ["README.md", "model-int8.safetensors", "generation_config.json"])
def test_files_that_a_user_added_to_the_export_or_edited_are_not_lost(name):
    write_job(model=RANDOM)
    run()
    Path("run/export", name).write_text("mine")
    assert command("export") == 0
    assert Path("run/export.1", name).read_text() == "mine"
    assert command("export") == 0
    assert not Path("run/export.2").exists()


def test_a_merged_model_is_renewed_with_the_adapter():
    save_base()
    write_job(lora={"rank": 4})
    run()
    command("export", "--merge")
    run("--training.steps=5")
    assert_gives(opened(), our_logits())


def test_the_exported_template_defaults_to_trainings_variables():
    save_base()
    Path("base/chat_template.jinja").write_text(
        "  {% macro head() %}{{ style.marks | join }}{% endmacro %}\n"
        "{{ head() }}{% if think is not defined or think %}Think.{% endif %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    variables = {"think": False, "style": {"marks": ["'é\"", "%}\n\\"]}}
    write_job(data={"chat_template_kwargs": variables})
    run()
    base, exported = (
        partial(AutoTokenizer.from_pretrained(folder).apply_chat_template, tokenize=False)
        for folder in ("base", "run/export")
    )
    messages = [{"role": "user", "content": "Hi"}]
    assert exported(messages) == base(messages, **variables)
    assert exported(messages, think=True) == base(messages, **variables | {"think": True})


def test_a_run_stopped_before_its_export_was_whole_writes_it_when_run_again(monkeypatch):
    write_job(model=RANDOM)
    run()
    old = contents("run/export")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(write, "save_tokenizer", lambda *_: 1 / 0)
        run("--training.steps=5")
    assert contents("run/export") == old
    assert run("--training.steps=5") == 0
    assert contents("run/export") != old


def test_the_generation_config_keeps_the_bases_settings_and_stops_where_answers_end():
    save_base(vocab_size=300)
    tokenizer = AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["<|done|>"], special_tokens=True)
    tokenizer.save_pretrained("base")
    GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=7).save_pretrained("base")
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    Path("chat.jinja").write_text(template)
    write_job(data={"chat_template": "chat.jinja"})
    run()
    config = GenerationConfig.from_pretrained("run/export")
    done = tokenizer.convert_tokens_to_ids("<|done|>")
    assert (config.temperature, config.eos_token_id) == (0.6, [done, tokenizer.eos_token_id, 7])
    assert AutoTokenizer.from_pretrained("run/export").chat_template == template


def test_random_weights_are_exported_with_the_tokenizers_ids():
    write_job(model=RANDOM)
    run()
    eos = load_tokenizer("bytes").eos_id
    assert read_json("run/export/config.json")["eos_token_id"] == eos
    assert read_json("run/export/generation_config.json")["eos_token_id"] == [eos]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens"], ["lm_head"], EVERY_TARGET])
def test_peft_and_the_merged_model_give_our_logits(tied, targets):
    save_base(family="qwen2", tie_word_embeddings=tied)
    write_job(lora={"rank": 4, "alpha": 6, "dropout": 0.1, "targets": targets})
    run()
    assert not Path("run/export").exists()
    assert all(".lora_" in key for key in Reader(latest()).shapes)
    logits = our_logits()
    assert not torch.allclose(opened("base")(IDS[None]).logits[0], logits, atol=1e-2)

    adapted = PeftModel.from_pretrained(opened("base"), "run/adapter")
    written = load_file("run/adapter/adapter_model.safetensors")
    assert written.keys() == get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    assert {tensor.dtype for tensor in written.values()} == {torch.float32}
    assert_gives(adapted, logits)

    assert command("export", "--merge") == 0
    stays_tied = tied and targets == ["q_proj"]
    assert read_json("run/export/config.json")["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" not in load_file("run/export/model.safetensors")) == stays_tied
    assert_gives(opened(), logits)


def test_the_adapter_names_its_base_from_any_working_folder(monkeypatch):
    save_base()
    write_job(lora={"rank": 4})
    run()
    logits = our_logits()
    monkeypatch.chdir("run")
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("adapter"), logits)


def test_a_merge_is_computed_in_float32_and_rounded_once():
    save_base(dtype=torch.bfloat16)
    write_job(lora={"rank": 4})
    run()
    command("export", "--merge")
    expected = PeftModel.from_pretrained(opened("base").float(), "run/adapter").merge_and_unload()
    torch.testing.assert_close(
        opened().state_dict(), expected.bfloat16().state_dict(), atol=0, rtol=0
    )


def test_a_random_base_is_drawn_again_for_the_merge(capsys):
    write_job(model=RANDOM, lora={"rank": 4}, checkpoint={"export_dtype": "float32"})
    run()
    assert command("export", "--merge") == 0
    assert_gives(opened(), our_logits())
    assert command("export", "--merge", "--debug.seed=1") == 2
    assert "debug.seed: 0 there, 1 here" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["train"], ["export"], ["generate", "--prompt", "a"]])
def test_a_lora_checkpoint_notices_a_changed_base_but_not_a_moved_one(words, capsys):
    save_base()
    write_job(lora={"rank": 4})
    run()
    shutil.copytree("base", "moved")
    save_base(seed=1)
    assert command(*words) == 2
    assert "the pretrained weights differ" in capsys.readouterr().err
    assert command(*words, "--model.pretrained", "moved") == 0


@pytest.mark.parametrize("override", ["lora.alpha=1", "lora.rank=2", "model.config.rope_theta=9"])
def test_another_models_checkpoint_is_not_exported(override, capsys):
    write_job(model=RANDOM, lora={"rank": 4})
    run()
    assert command("export", f"--{override}") == 2
    assert override.partition("=")[0] + ": " in capsys.readouterr().err


def test_another_tokenizer_is_not_exported(capsys):
    save_base(vocab_size=300)
    tokenizer = AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained("other")
    write_job()
    run()
    assert command("export", "--model.hf_assets_path=other") == 2
    assert "the tokenizer differs" in capsys.readouterr().err


def test_a_merge_never_overwrites_the_base(capsys):
    save_base("run/export")
    before = contents("run/export")
    write_job(model={"pretrained": "run/export"}, lora={"rank": 4})
    assert run() == 0
    assert command("export", "--merge") == 2
    assert "model.pretrained" in capsys.readouterr().err
    assert contents("run/export") == before


def test_export_takes_any_kept_step_and_needs_neither_the_data_nor_the_base_weights(capsys):
    save_base()
    write_job(checkpoint={"interval": 2})
    assert command("export") == 2
    assert "no checkpoint to export" in capsys.readouterr().err
    run()
    Path("rows.jsonl").unlink()
    Path("base/model.safetensors").unlink()
    Path("run/checkpoint/step-3/checkpoint.json").unlink()
    assert command("export", "--step", "2") == 0
    assert capsys.readouterr().out == "run/export\n"
    second = everything_in(find(Path("run/checkpoint"), 2))["model.model.norm.weight"]
    assert torch.equal(opened().model.norm.weight, second)
