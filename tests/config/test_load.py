import json
import shutil
from pathlib import Path

import pytest

from tests.config.conftest import SMALLEST
from titanlite.config.load import job_from, load_job
from titanlite.config.schema import PROJECTIONS
from titanlite.config.write import job_toml
from titanlite.errors import JobError


def fault(function, *arguments):
    with pytest.raises(JobError) as caught:
        function(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "lr", "weight_decay"),
    [
        ("", 3e-4, 0.1),
        ("model.pretrained = 'a/b'", 2e-5, 0),
        ("model.pretrained = 'a/b'\nlora.rank = 8", 2e-4, 0),
        ("optimizer = { lr = 0, weight_decay = 0 }", 0, 0),
    ],
)
def test_the_optimizers_defaults_follow_the_kind_of_training(load, text, lr, weight_decay):
    optimizer = load(text, "--objective.name", "next_token").optimizer
    assert (optimizer.lr, optimizer.weight_decay) == (lr, weight_decay)


def test_what_is_left_out_gets_its_default(load):
    job = load("lora.rank = 8")
    assert (job.lora.alpha, job.lora.dropout, job.lora.targets) == (16, 0, list(PROJECTIONS))
    assert (job.job.dump_folder, job.training.epochs) == ("outputs/mine", 1)
    assert job.validation.enable is False
    assert load("training.steps = 5").training.epochs is None
    assert load("validation.holdout = 0.1").validation.enable is True


def test_minus_one_gives_the_shard_degree_every_rank_left_over(load):
    job = load("parallelism.data_parallel_shard_degree = -1\nvalidation.steps = -1")
    assert job.validation.steps is None
    assert job.parallelism.data_parallel_shard_degree is None
    assert job.parallelism.data_parallel_replicate_degree == 1
    assert job.parallelism.tensor_parallel_degree == 1


def test_all_faults_come_together_with_file_key_value_and_fix(load):
    Path("base.toml").write_text(SMALLEST + "seq_length = 512\n")
    text = "optimizer.lr = '3e-4'\nparallelism.pipeline_parallel_degree = 2"
    assert fault(load, text, "--training.steps", "0").splitlines() == [
        "base.toml: training.seq_length = 512: no such key. The nearest is training.seq_len; "
        "`titanlite --help-keys` lists them all.",
        "command line: training.steps = 0: should be greater than 0.",
        'mine.toml: optimizer.lr = "3e-4": expected a number, not text.',
        "mine.toml: parallelism.pipeline_parallel_degree = 2: there is no pipeline parallelism. "
        "Set it to 1, and use data_parallel_shard_degree and tensor_parallel_degree.",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("training.lr = 1", "nearest is optimizer.lr"),
        ("optimizer.learning_rate = 1", "nearest is optimizer.lr"),
        ("trainig.steps = 1", "nearest is training.steps"),
        ("seq_len = 8", "nearest is training.seq_len"),
        ("[nonsense]", "nonsense = {}: no such key"),
        ("lora = 8", "this is a section"),
        ("[job]\nextends = 'x.toml'", "at the top of the file"),
        ("unset = ['training.stepz']", "nearest is training.steps"),
        ("training.steps = true", "expected a whole number"),
        ("training.steps = 2.5", "expected a whole number"),
        ("training.steps = { a = 1 }", "expected a whole number"),
        ("optimizer.lr = nan", "finite"),
        ("optimizer.name = 'SGD'", 'expected "AdamW" or "Muon"'),
        ("compile.enable = 'false'", "expected true or false"),
        ("lora.targets = 'q_proj'", "expected a list of text"),
        ("lora.alpha = 8", "LoRA is off without lora.rank"),
        ("lora.targets = ['q_proj']", "LoRA is off without lora.rank"),
        ("lora = { rank = 2, targets = [] }", "name a module"),
        ("model.converters = ['mx']", 'model.converters = ["mx"]: expected a list of "float8"'),
        ("model = { pretrained = 'a/b', flavor = '8B' }", "Keep one"),
        ("model.revision = 'main'", "model.pretrained, which is not set"),
        ("unset = ['model']", "a model is required"),
        ("unset = ['training.dataset']", "data is required"),
        ("training.dataset = ''", "it is empty"),
        ("parallelism.context_parallel_degree = 2", "no context parallelism"),
        ("activation_checkpoint.selective_ac_option = 'ops'", 'expected "op" or a number'),
        ("data.prompt = 'q'", "data.response: data.prompt needs it"),
        ("data.response = 'a'", "data.prompt: data.response needs it"),
        ("data = { text = 't', system = 's' }", "leave out prompt, response and system"),
        ("data.date = '1/2/2025'", "YYYY-MM-DD"),
        ("[data.mix]\ndataset = 'a'", "[[data.mix]]"),
        ("[[data.mix]]\nweight = 2", "data.mix.0.dataset: each set"),
        ("[[data.mix]]\ndataset = 'a'\nwieght = 2", "nearest is data.mix.0.weight"),
        ("[[data.mix]]\ndataset = 'a'\nprompt = 'q'", "data.mix.0.response"),
        ("training.dataset = 'b'\n[[data.mix]]\ndataset = 'a'", "data.mix takes its place"),
        ("validation.enable = true", "set validation.dataset"),
        ("validation = { holdout = 0.1, split = 'test' }", "Keep one"),
        ("validation.dataset_path = 'x'", "validation.dataset, which is not set"),
        ("checkpoint.keep_best = true", "needs validation"),
        ("checkpoint.folder = './export/steps'", "the finished model is written there"),
        ("lora.adapter = 'a'\ncheckpoint.initial_load_path = 'b'", "also names weights"),
        ("profiling = { enable_profiling = true, profile_freq = 2 }", "take 4 steps"),
    ],
)
def test_a_fault_is_named_with_its_fix(load, text, words):
    assert words in fault(load, text)


def test_a_misspelt_key_is_not_also_reported_as_missing():
    document = {"model": {"flavor": "s"}, "training": {"datset": "c4"}}
    assert len(fault(job_from, document).splitlines()) == 1


@pytest.mark.parametrize(
    "text",
    [
        "parallelism.enable_async_tensor_parallel = true",
        "validation.freq = 8",
        "activation_checkpoint.memory_budget = 0.2",
    ],
)
def test_a_setting_without_effect_gets_one_line(load, caplog, text):
    load(text)
    [notice] = caplog.messages
    assert notice.startswith(f"mine.toml: {text}: ")
    assert "\n" not in notice


def test_settings_of_a_feature_that_is_switched_off_are_accepted(load, caplog):
    text = "validation = { enable = false, dataset = 'c4_validation', freq = 5 }\n"
    job = load(text + "quantize.linear.float8.enable_fsdp_float8_all_gather = true")
    assert job.validation.enable is False
    assert not caplog.messages


def test_extends_is_relative_to_its_file_and_leaves_the_dump_folder(load):
    Path("jobs").mkdir()
    Path("jobs/child.toml").write_text("extends = '../mine.toml'\nmodel.config.b = 3")
    load("job.dump_folder = 'here'\nmodel.config = { a = 1, b = 2 }")
    job = load_job("jobs/child.toml")
    assert (job.job.dump_folder, job.model.flavor) == ("outputs/child", "debugmodel")
    assert job.model.config == {"a": 1, "b": 3}


def test_a_circle_or_a_gap_in_extends_is_named(load):
    Path("base.toml").write_text("extends = './mine.toml'")
    assert "mine.toml extends base.toml extends mine.toml" in fault(load)
    Path("base.toml").write_text("extends = 'gone.toml'")
    assert "gone.toml, which base.toml extends" in fault(load)


def test_pretrained_and_random_weights_displace_each_other(load):
    model = load("model.hf_assets_path = 'bytes'", "--model.pretrained", "a/b").model
    assert (model.name, model.flavor, model.hf_assets_path) == (None, None, None)
    text = "model = { pretrained = 'a/b', revision = 'v1' }"
    model = load(text, "--model.name", "qwen3", "--model.flavor", "8B").model
    assert (model.pretrained, model.revision) == (None, None)
    assert load(text, "--model.pretrained", "a/c").model.revision is None
    assert load(text, "--model.pretrained", "a/b").model.revision == "v1"


def test_a_folder_without_a_tokenizer_keeps_the_inherited_one(load):
    Path("weights").mkdir()
    job = load("model.hf_assets_path = 'bytes'", "--model.pretrained", "weights")
    assert job.model.hf_assets_path == "bytes"


def test_another_dataset_drops_only_what_located_the_old_one(load):
    text = "training = { dataset = 'a/web', dataset_path = 'old' }\n"
    text += "data = { subset = '10BT', split = 'big', revision = 'v1', text = 't' }"
    job = load(text, "--training.dataset", "a/web-edu")
    assert (job.training.dataset_path, job.data.revision, job.data.subset) == (None, None, "10BT")
    Path("rows.jsonl").touch()
    data = load(text, "--training.dataset", "rows.jsonl").data
    assert (data.subset, data.split, data.text) == (None, "train", "t")
    job = load(text, "--training.dataset_path", "new", "--training.dataset", "c4")
    assert job.training.dataset_path == "new"


def test_a_mix_inherits_from_data_and_displaces_a_dataset(load):
    text = "[data]\nprompt = 'q'\nresponse = 'a'\ntruncate = true\n"
    text += "[[data.mix]]\ndataset = 'one'\ntruncate = false\n"
    text += "[[data.mix]]\ndataset = 'two'\ntext = 't'"
    job = load(text, "--data.mix.1.weight", "3")
    one, two = job.data.mix
    assert job.training.dataset is None
    assert (one.prompt, one.truncate, one.weight) == ("q", False, 1)
    assert (two.prompt, two.text, two.truncate, two.weight) == (None, "t", True, 3)
    assert load(text, "--training.dataset", "c4").data.mix == []
    assert len(load(text, "--data.mix", "[{ dataset = 'x' }]").data.mix) == 1


def test_an_adapter_supplies_the_lora_keys(load):
    def adapter(*overrides, **changes):
        peft = {"r": 4, "lora_alpha": 6, "lora_dropout": 0.1, "target_modules": ["v_proj"]}
        Path("adapter_config.json").write_text(json.dumps(peft | changes))
        return load("lora.adapter = '.'", *overrides).lora

    assert "adapter_config.json is not a PEFT" in fault(load, "lora.adapter = '.'")
    lora = adapter()
    assert (lora.rank, lora.alpha, lora.dropout, lora.targets) == (4, 6, 0.1, ["v_proj"])
    assert adapter(use_rslora=True).alpha / 4 == 6 / 4**0.5
    assert adapter(target_modules=r".*\.(q|up)_proj").targets == ["q_proj", "up_proj"]
    assert "has rank 4 on v_proj" in fault(adapter, "--lora.rank=8")
    assert "use_dora" in fault(lambda: adapter(use_dora=True))


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_saved_on_windows_is_the_same_job(load, newline):
    text = 'data.text = """a\nü\n"""\n' + SMALLEST
    Path("base.toml").write_text(text, encoding="utf-8-sig", newline=newline)
    assert load().data.text == "a\nü\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("training.dataset = \u201cc4\u201d", "LEFT DOUBLE QUOTATION MARK"),
        ("training.steps =\u00a05", "NO-BREAK SPACE"),
        ('training.dataset = "C:\\Users\\me.csv"', "forward slashes"),
        ('training.dataset = "data\\train.csv"', "forward slashes"),
        ("training.dataset = 'data\\my.csv'", "forward slashes"),
        ("optimizer.lr = 0,001", "line 2: not valid TOML"),
        ("```toml", "GRAVE ACCENT"),
        ("[lora]\n[lora]", "each key once"),
    ],
)
def test_a_mistyped_file_gets_its_cause(load, text, words):
    assert words in fault(load, text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(load, encoding):
    Path("base.toml").write_text("# café\n" + SMALLEST, encoding=encoding)
    assert "base.toml is not UTF-8" in fault(load)


def test_torchtitans_job_files_load(samples):
    paths = sorted(samples.glob("torchtitan_jobs/*.toml"))
    jobs = [load_job(path, ["--model.hf-assets-path", "bytes"]) for path in paths]
    assert [job.model.flavor for job in jobs] == [
        "405B",
        "70B",
        "8B",
        "debugmodel",
        "0.6B",
        "1.7B",
        "32B",
    ]


@pytest.mark.parametrize("key", ["training.fp16", "lora.enable", "optimizer.momentum", "zzz.qqq"])
def test_a_key_that_is_near_none_gets_no_guess(load, key):
    message = fault(load, f"{key} = 1")
    assert "no such key" in message and "nearest" not in message


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.config.rms_norm_eps=inf", "finite"),
        ("data.chat_template_kwargs.a=[{b=nan}]", "finite"),
        ("optimizer.lr=1e300", "too large"),
        ("debug.seed=0x" + "f" * 5000, "too large"),
        ("training.steps=" + "9" * 5000, "too large|finite"),
        ("training.steps=1e20", "less than or equal to 1000000000000"),
        ("training.seq_len=1000000000", "less than or equal to 16777216"),
        ("training.global_batch_size=1000000000", "less than or equal to 1048576"),
        ("model.config.a=" + "[" * 40 + "]" * 40, "32 levels"),
        ("model.config.a=" + "[" * 5000 + "]" * 5000, "32 levels"),
        ("model.config" + ".a" * 5000 + "=1", "32 (levels|parts)"),
    ],
    ids=lambda text: text[:32],
)
def test_a_value_past_a_limit_is_refused_in_a_file_and_as_an_override(load, setting, words):
    for arguments in ([setting], ["", f"--{setting}"]):
        with pytest.raises(JobError, match=words) as refusal:
            load(*arguments)
        assert len(str(refusal.value)) < 400


def test_a_huge_file_a_flood_of_faults_and_undecodable_names_get_short_messages(load):
    assert "over 4 MiB" in fault(load_job, "/dev/zero")
    flood = fault(load, "".join(f"key_{n} = 1\n" for n in range(3000)))
    assert flood.endswith("And 2,980 more.")
    assert "not valid UTF-8" in fault(load, "", "--training.dataset=caf\udce9.jsonl")
    assert "255 bytes" in fault(load, "", "--job.dump_folder=" + "x" * 300)


@pytest.mark.parametrize("older_release", [False, True])
def test_a_copied_runs_job_file_means_the_copy(load, older_release):
    lines = job_toml(load("job.dump_folder = 'run'"), {}).splitlines(keepends=True)
    if older_release:
        del lines[1]
    Path("run").mkdir()
    Path("run/job.toml").write_text("".join(lines))
    Path("run/metrics.jsonl").touch()
    shutil.copytree("run", "copy")
    assert load_job("run/job.toml").job.dump_folder == "run"
    assert load_job("copy/job.toml").job.dump_folder == "copy"
    assert load_job("copy/job.toml", ["--job.dump_folder=other"]).job.dump_folder == "other"
    Path("copy/job.toml").write_text("".join(lines).replace('= "run"', '= "edited"'))
    assert load_job("copy/job.toml").job.dump_folder == ("copy" if older_release else "edited")
