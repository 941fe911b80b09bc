import pytest

from benchmarks.memory import estimated_tensors, measure, plan_of


@pytest.mark.parametrize(
    "case",
    [
        "1xCPU size=s layers=3 seq=512 rows=4 none",
        "1xH100 size=1B layers=3 seq=8192 rows=4 selective=op muon",
        "1xH100 qwen3 size=8B layers=4 seq=8192 rows=2 budget=0.5 lora=64 dropout=0.1",
        "8xH100 size=8B layers=3 seq=512 rows=1 shard=8 full",
        "16xH100 size=70B layers=3 seq=8192 rows=4 batch=32 replicate=2 shard=2 tp=4 selective=2",
    ],
)
def test_the_estimate_is_within_a_tenth_of_the_tracked_peak(case):
    plan = plan_of(case)
    assert estimated_tensors(plan) == pytest.approx(measure(plan), rel=0.1)


@pytest.mark.parametrize(
    "case",
    [
        "64xH100 size=70B seq=8192 rows=8 shard=8 tp=8 full",
        "64xH100 size=agpt-20b seq=8192 rows=1 batch=64",
    ],
)
def test_a_large_model_takes_a_step_as_one_rank_of_64(case):
    plan = plan_of(case)
    peak = measure(plan, steps=1)
    # The peak holds at least this rank's float32 masters and gradients, and fits the device.
    assert 8 * plan.work.sizes(1).model.all / 64 / 2**30 < peak < plan.work.hardware.memory_gib
