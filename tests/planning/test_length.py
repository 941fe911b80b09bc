import math

import pytest

from titanlite.config.load import job_from
from titanlite.errors import JobError
from titanlite.planning.length import global_batch_size, length_keys


def length(rows, ranks=1, **training):
    sections = {"model": {"flavor": "s"}, "validation": {"holdout": 0.1}}
    job = job_from({"training": {"dataset": "c4", **training}, **sections})
    batch = global_batch_size(job.training, ranks, rows)
    keys = length_keys(job, batch, rows, lambda size, epochs: math.ceil(rows * epochs / size))
    return job.with_keys(keys)


@pytest.mark.parametrize("ranks", [1, 3, 64])
@pytest.mark.parametrize(
    ("rows", "training", "batch", "steps"),
    [
        (32_000, {}, 32, 1000),
        (32_000, {"seq_len": 8192, "epochs": 0.5}, 8, 2000),
        (1000, {}, 8, 125),
        (5, {"epochs": 2}, 1, 10),
        (32_000, {"steps": 10, "epochs": 1}, 32, 10),
        (32_000, {"steps": 5000, "epochs": 1}, 32, 1000),
        (32_000, {"steps": 5000}, 32, 5000),
        (5, {"steps": 50}, 5, 50),
        (None, {"steps": 7}, 32, 7),
    ],
)
def test_the_default_batch_never_depends_on_the_ranks(ranks, rows, training, batch, steps):
    found = length(rows, ranks, **training).training
    assert (found.global_batch_size, found.steps) == (batch, steps)


def test_a_local_batch_size_is_multiplied_by_the_ranks_unless_the_global_one_is_given():
    assert length(100, 4, local_batch_size=2).training.global_batch_size == 8
    assert length(100, 4, local_batch_size=2, global_batch_size=5).training.global_batch_size == 5


def test_warm_up_and_validation_are_shares_of_the_run():
    job = length(None, steps=1000)
    assert (job.lr_scheduler.warmup_steps, job.validation.freq) == (30, 100)


def test_a_stream_needs_steps():
    with pytest.raises(JobError, match=r"Set training\.steps"):
        length(None)
