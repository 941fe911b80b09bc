import json

import pytest
import torch

from titanlite.config.schema import Profiling
from titanlite.watch.profiling import profiled


def take_steps(settings, folder, first_step, last_step):
    with profiled(settings, folder, rank=3, first_step=first_step) as after_step:
        for step in range(first_step + 1, last_step + 1):
            with torch.profiler.record_function(f"work of step {step}"):
                torch.ones(2).sum()
            after_step()


def traced_steps(folder):
    return {
        trace.parent.name: [
            int(event["name"].split()[-1])
            for event in json.loads(trace.read_text())["traceEvents"]
            if event.get("name", "").startswith("work of step")
        ]
        for trace in folder.glob("profile_traces/*/rank3_trace.json")
    }


@pytest.mark.parametrize("first_step", [0, 2, 4])
def test_traces_hold_the_multiples_of_the_frequency_wherever_the_run_resumed(tmp_path, first_step):
    take_steps(Profiling(enable_profiling=True, profile_freq=5), tmp_path, first_step, 11)
    assert traced_steps(tmp_path) == {"iteration_5": [5], "iteration_10": [10]}


def test_nothing_is_written_by_default(tmp_path):
    take_steps(Profiling(), tmp_path, 0, 10)
    assert not list(tmp_path.iterdir())


def test_a_trace_that_cannot_be_written_does_not_end_the_run(tmp_path, capsys):
    (tmp_path / "profile_traces").write_text("a file where the folder should be")
    take_steps(Profiling(enable_profiling=True, profile_freq=4), tmp_path, 0, 5)
    assert "training continues" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_memory_snapshots_without_a_gpu_get_a_notice(tmp_path, capsys):
    take_steps(Profiling(enable_memory_snapshot=True, profile_freq=1), tmp_path, 0, 1)
    assert "no effect without a GPU" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_memory_snapshots_are_written_on_a_gpu(tmp_path):
    torch.ones(1, device="cuda")
    take_steps(Profiling(enable_memory_snapshot=True, profile_freq=2), tmp_path, 0, 2)
    assert (tmp_path / "memory_snapshot/iteration_2/rank3_memory_snapshot.pickle").stat().st_size
