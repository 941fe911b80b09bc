from operator import attrgetter
from pathlib import Path

import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from titanlite.config.keys import KEYS
from titanlite.config.load import job_from, load_job
from titanlite.config.write import job_toml
from titanlite.errors import JobError


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("--training.seq_len 64", "training.seq_len", 64),
        ("--training.seq-len=64", "training.seq_len", 64),
        ("--training.steps 1e3", "training.steps", 1000),
        ("--training.steps 1 --training.steps 2", "training.steps", 2),
        ("--training.steps 1 --training.steps None", "training.steps", None),
        ("--training.steps 1 --unset training.steps", "training.steps", None),
        ("--lora.rank 4 --lora.alpha 2 --unset lora", "lora.enabled", False),
        ("--validation.steps -1", "validation.steps", None),
        ("--compile.enable", "compile.enable", True),
        ("--compile.enable --debug.seed 1", "compile.enable", True),
        ("--compile.enable False", "compile.enable", False),
        ("--compile.no-enable", "compile.enable", False),
        ("--data.no-isolate-documents", "data.isolate_documents", False),
        ("--activation-checkpoint.mode none", "activation_checkpoint.mode", "none"),
        ("--compile.components loss,model", "compile.components", ["loss", "model"]),
        ('--compile.components ["loss"]', "compile.components", ["loss"]),
        ("--compile.components=", "compile.components", []),
        ("--data.subset 007", "data.subset", "007"),
        ("--data.subset None", "data.subset", "None"),
        ("--data.text=a=b,c-d", "data.text", "a=b,c-d"),
        ("--job.dump_folder=~/run", "job.dump_folder", str(Path.home() / "run")),
        ("--model.config.num-hidden-layers 8", "model.config", {"num_hidden_layers": 8}),
        ("--model.config.x null --model.config.y 1e-5", "model.config", {"x": None, "y": 1e-5}),
        ("--model.config.r {a=1} --model.config.r.b z", "model.config", {"r": {"a": 1, "b": "z"}}),
        ("--data.chat_template_kwargs.think false", "data.chat_template_kwargs", {"think": False}),
    ],
)
def test_every_spelling_of_an_override(load, words, key, value):
    assert attrgetter(key)(load("", *words.split())) == value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--training.step 5", 'training.step = "5": no such key. The nearest is training.steps'),
        ("--steps 5", "nearest key is --training.steps"),
        ("--training.steps", "needs a value: a whole number"),
        ("--training.steps --compile.enable", "needs a value"),
        ("--training.steps many", 'training.steps = "many": expected a whole number'),
        ("--compile.enable maybe", "expected true or false"),
        ("--compile.no-enable true", "takes no value"),
        ("--lora.targets q_proj v_proj", "separate a list's items with commas"),
        ("--data.mix.3.weight 1", "data.mix.0.dataset"),
        ("--unset", "needs a value"),
    ],
)
def test_a_bad_override_says_what_would_work(load, words, message):
    with pytest.raises(JobError, match=message):
        load("", *words.split())


SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "job.description": st.text(),
        "data.text": st.text() | st.sampled_from(["true", "1", "[a]", "none", "--x.y", "-1"]),
        "data.shuffle": st.booleans(),
        "data.chat_template_kwargs.n": st.integers(-9, 9) | st.booleans(),
        "training.steps": st.integers(1, 10**12),
        "optimizer.lr": st.floats(0, 10),
        "lora.rank": st.integers(1, 256),
        "lora.targets": st.lists(st.sampled_from(["q_proj", "lm_head"]), min_size=1),
        "lr_scheduler.decay_type": st.sampled_from(["linear", "sqrt", "cosine"]),
    },
)


@given(SETTINGS, st.booleans(), st.booleans())
@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
def test_overrides_a_file_and_the_written_job_agree(load, values, hyphens, joined):
    if "lora.targets" in values:
        values.setdefault("lora.rank", 8)
    lines, words = [], []
    for name, value in values.items():
        lines.append(name + tomli_w.dumps({"x": value}).removeprefix("x"))
        option = "--" + (name.replace("_", "-") if hyphens else name)
        text = ",".join(value) if isinstance(value, list) else str(value)
        words += [f"{option}={text}"] if joined or text.startswith("--") else [option, text]
    job = load("", *words)
    assert job.model_dump() == load("".join(lines)).model_dump()
    Path("job.toml").write_text(job_toml(job, {}), encoding="utf-8")
    assert load_job("job.toml").model_dump() == job.model_dump()


NAMES = st.sampled_from(
    [*KEYS, "lora", "data.mix.0.dataset", "data.mix.1.weight", "model.config.a"]
)
SCALARS = st.booleans() | st.integers(-2, 2) | st.floats() | st.text(max_size=5) | st.dates()
VALUES = (
    SCALARS
    | st.lists(SCALARS, max_size=2)
    | st.dictionaries(st.text(max_size=2), SCALARS, max_size=2)
)


@given(st.dictionaries(NAMES, VALUES, max_size=6))
@settings(derandomize=True, database=None, deadline=None, max_examples=200)
def test_any_settings_give_a_job_or_a_message_that_names_a_key(values):
    try:
        job = job_from({"model.flavor": "s", "training.dataset": "c4", **values})
    except JobError as error:
        assert str(error).startswith(("job: ", "lora.adapter: "))
    else:
        assert job.optimizer.weight_decay >= 0
