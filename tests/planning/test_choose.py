import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from titanlite.backends.hardware import Hardware, named_hardware
from titanlite.backends.measured import MeasuredRates, save_rates
from titanlite.config.load import load_job
from titanlite.errors import JobError
from titanlite.models.source import open_model
from titanlite.planning.choose import make_plan
from titanlite.planning.rates import with_measured_rates


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "job.toml"
    path.write_text("model = { name = 'llama3', flavor = '8B' }\ntraining.dataset = 'c4'")

    def plan(devices, overrides=""):
        job = load_job(path, overrides.split())
        hardware = named_hardware(devices) if isinstance(devices, str) else devices
        return make_plan(job, open_model(job.model).architecture, hardware)

    return plan


QWEN_LORA = "--model.name qwen3 --lora.rank 16 --training.seq_len 4096"


def test_qwen3_8b_with_lora_fits_24_gib_by_default(plan):
    assert plan("1x24GiB", QWEN_LORA).fits


def test_recomputation_grows_only_as_memory_shrinks(plan):
    plans = [plan("1xH100", f"{QWEN_LORA} --job.memory_gib {gib}") for gib in (79, 32, 24)]
    assert [p.job.activation_checkpoint.mode == "none" for p in plans] == [True, False, False]
    assert plans[1].strategy.recomputed < plans[2].strategy.recomputed < 36
    assert all(p.memory_gib < gib for p, gib in zip(plans, (79, 32, 24), strict=True))


@pytest.mark.parametrize("devices", ["1x24GiB", "trn1.2xlarge"])
def test_a_smaller_micro_batch_comes_before_recomputation(plan, devices):
    assert plan(devices, "--model.name qwen3 --model.flavor 0.6B").strategy.recomputed == 0


def test_a_micro_batch_that_saturates_the_gpu_is_not_doubled(plan):
    overrides = "--model.config.num_hidden_layers 8 --training.seq_len 8192"
    assert plan("1xH200", overrides).strategy.micro_batch_size == 1


def test_cheap_results_are_recomputed_only_where_that_costs_under_a_hundredth(plan):
    long = "--training.seq_len 8192 --training.global_batch_size 4"
    pretraining = plan("1xH100", f"--model.config.num_hidden_layers 8 {long}")
    assert pretraining.job.activation_checkpoint.by_operator
    lora = plan("1xH100", f"--model.name qwen3 --lora.rank 64 {long}")
    assert lora.job.activation_checkpoint.mode == "none"


def test_a_model_is_split_only_as_far_as_it_must_be(plan):
    assert plan("8xH100", "--model.flavor s").strategy.layout == (8, 1, 1)
    assert plan("8xH100", "--training.seq_len 8192").strategy.layout == (1, 8, 1)


@pytest.mark.parametrize("devices", ["2x4090", "4x3090", "4xA10G", "8xL4", "8x24GiB"])
def test_cards_on_pcie_replicate_a_model_that_fits_on_one(plan, devices):
    chosen = plan(devices, f"{QWEN_LORA} --training.seq_len 2048")
    assert chosen.fits and chosen.layout.replicate == chosen.work.hardware.count


def test_a_measured_link_replaces_the_data_sheets(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("TITANLITE_CACHE", str(tmp_path))
    cards = named_hardware("2x3090")
    assert plan(with_measured_rates(cards), QWEN_LORA).layout.replicate == 2
    save_rates(cards.name, MeasuredRates({"bfloat16": 60e12}, link_bandwidth=50e9))  # A bridge.
    assert plan(with_measured_rates(cards), QWEN_LORA).layout.replicate == 1
    assert plan(with_measured_rates(named_hardware("2x4090")), QWEN_LORA).layout.replicate == 2


def test_a_card_without_bfloat16_trains_in_float32(plan):
    assert plan("1xT4", "--model.flavor s").job.training.mixed_precision_param == "float32"


def test_a_local_batch_size_is_multiplied_by_every_rank_where_that_fits(plan):
    assert plan("8xH100", "--training.local_batch_size 4").job.training.global_batch_size == 32


def test_tensor_parallelism_stays_in_a_node_unless_asked(plan):
    one_row = "--training.global_batch_size 1"
    assert plan("64xH100", one_row).strategy.layout.tensor <= 8
    assert plan("64xH100", "--parallelism.tensor_parallel_degree 16").strategy.layout.tensor == 16


def test_a_chosen_tensor_degree_is_one_that_the_sequence_and_the_chips_allow(plan):
    one_row = "--training.global_batch_size 1"
    assert plan("8xH100", f"{one_row} --training.seq_len 8190").strategy.layout.tensor == 2
    assert plan("trn1.32xlarge", "--training.global_batch_size 8").strategy.layout.tensor != 4


def test_a_cpu_gets_float32_small_micro_batches_and_no_compilation(plan):
    cpu = Hardware("cpu", "CPU", 2, 2, 16)
    job = plan(cpu, "--model.flavor s --training.seq_len 512").job
    assert (job.training.mixed_precision_param, job.compile.enable) == ("float32", False)
    assert (job.training.local_batch_size, job.parallelism.tensor_parallel_degree) == (4, 1)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("--parallelism.tensor_parallel_degree 3", "32 query heads.*Use one of 1, 2, 4, 8, 16, 32"),
        ("--parallelism.tensor_parallel_degree 16", "multiple of 16 ranks, but the job has 8"),
        ("--parallelism.data_parallel_shard_degree 3", "data_parallel_shard_degree = 3"),
        ("--parallelism.tensor_parallel_degree 8 --training.seq_len 8191", "such as 8192"),
        (
            "--parallelism.tensor_parallel_degree 8 --model.config.num_attention_heads 28 "
            "--model.config.num_key_value_heads 4 --model.config.hidden_size 3584",
            "tensor_parallel_degree = 8 must divide the model's 28 query heads",
        ),
    ],
)
def test_an_impossible_layout_is_refused_by_name(plan, overrides, words):
    with pytest.raises(JobError, match=words):
        plan("8xH100", overrides)


@pytest.mark.parametrize(
    ("devices", "overrides", "change"),
    [
        ("8xH100", "--training.local_batch_size 1024", "--unset training.local_batch_size"),
        ("1x24GiB", f"{QWEN_LORA} --activation_checkpoint.mode none", "activation_checkpoint.mode"),
        ("8xH100", "--parallelism.data_parallel_replicate_degree 8", "--unset parallelism"),
        ("1x24GiB", f"{QWEN_LORA} --training.seq_len 65536", "--training.seq_len"),
    ],
)
def test_the_advised_change_fits(plan, devices, overrides, change):
    before = plan(devices, overrides)
    advised = re.search(r"It fits with (.*?)(, or on .*|\.)$", before.advice())[1]
    after = plan(devices, f"{overrides} {advised}")
    assert (before.fits, after.fits) == (False, True)
    assert change in advised
    if "seq_len" not in change:
        assert after.job.training.global_batch_size == before.job.training.global_batch_size


def test_lora_is_advised_for_a_pretrained_model_that_nothing_else_helps(plan):
    from_scratch = plan("1x24GiB")
    job = from_scratch.work.job.updated(model={"pretrained": "a/b"})
    tuning = make_plan(job, from_scratch.work.model, from_scratch.work.hardware)
    assert "It fits with --lora.rank 16, or on" in tuning.advice()
    assert "lora" not in from_scratch.advice()


def test_the_advised_device_count_is_the_smallest(plan):
    count = int(re.search(r"on (\d+) such devices", plan("1xH100").advice())[1])
    assert [plan(f"{n}xH100").fits for n in range(1, count + 1)] == [False] * (count - 1) + [True]


def test_a_plan_that_ran_out_anyway_is_advised_a_smaller_one(plan):
    before = plan("1xH100", QWEN_LORA)
    advised = re.search(r"--job.memory_gib [\d.]*\d", before.advice())[0]
    after = plan("1xH100", f"{QWEN_LORA} {advised}")
    assert after.fits and after.memory_gib < 0.9 * before.memory_gib


@given(
    st.sampled_from(["s", "1B", "8B"]), st.integers(1, 24), st.integers(8, 99), st.integers(1, 9)
)
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
def test_a_plan_uses_every_rank_keeps_the_batch_and_means_what_it_wrote(plan, size, n, gib, rows):
    overrides = f"--model.flavor {size} --training.global_batch_size {rows}"
    first = plan(f"{n}x{gib}GiB", overrides)
    layout, strategy = first.strategy.layout, first.strategy
    assert layout.data_parallel * layout.tensor == n
    assert first.job.training.global_batch_size == rows
    assert strategy.micro_batch_size * strategy.micro_batches * layout.data_parallel >= rows
    chosen = " ".join(f"--{key} {value}" for key, value in first.choices.items())
    again = plan(f"{n}x{gib}GiB", f"{overrides} {chosen}")
    assert (again.strategy, again.choices) == (strategy, {})
