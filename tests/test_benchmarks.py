"""The comparison's jobs are sound, and its page says what the results say. Nothing is timed."""

import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import pytest

from titanlite.backends.hardware import named_hardware
from titanlite.config.load import load_job
from titanlite.models.source import open_model
from titanlite.planning.choose import make_plan

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
with mock.patch.object(sys, "path", [str(BENCHMARKS), *sys.path]):
    import compare
    import measure
    import report
    import workloads


def workload(name, small=False):
    args = compare.parse(["--small"] * small)
    args.gpu = not small
    return workloads.WORKLOADS[name](args)


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_every_job_loads_and_every_target_names_its_runs(name, small, tmp_path):
    runs = workload(name, small).runs
    jobs = [run.settings for run in runs if run.tool == "titanlite"]
    assert jobs
    for settings in jobs:
        job = load_job(measure.job_file(settings, tmp_path / "job.toml"))
        assert job.training.local_batch_size is job.compile.enable is None
    for target in report.TARGETS:
        if target.workload == name:
            assert {target.ours, target.theirs} <= {
                label for run in runs for label in (run.label, run.label.split(",")[0])
            }


def test_the_models_have_their_published_sizes_and_fit_an_h100(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes, billions = workload("shapes"), {}
    shapes.prepare(tmp_path)
    for run in [*shapes.runs, workload("b").runs[0]]:
        job = load_job(measure.job_file(run.settings, tmp_path / "job.toml"))
        plan = make_plan(job, open_model(job.model).architecture, named_hardware("H100"))
        assert plan.fits, run.label
        count = plan.work.sizes(1).model
        billions[run.label] = round((count.all - count.trained * job.lora.enabled) / 1e9, 2)
    published = {"as A": 8.19, "Qwen3-0.6B": 0.6, "Qwen2.5-7B": 7.62, "Mistral-7B": 7.24}
    assert published.items() <= billions.items()


def test_speed_leaves_out_the_steps_that_compile():
    records = [{"step": n, "loss": 1, "tokens": 100 * n, "elapsed": 60 + n / 2} for n in range(11)]
    figures = measure.figures(records)
    assert figures["tokens_per_second"] == 200
    assert figures["first_step_seconds"] == 60.5


def keep(folder, name, figure, runs):
    runs = {label: {"losses": [3.0, 2.5], **run} for label, run in runs.items()}
    about = dict.fromkeys(["title", "hardware", "date", "command"], name)
    result = {"figure": figure, "runs": runs, "failed": ["lost"], "versions": [{"torch": "2.13"}]}
    (folder / f"{name}.json").write_text(json.dumps(about | result))


def test_the_page_is_written_from_the_results_between_its_markers(tmp_path):
    speeds = {"titanlite": {"tokens_per_second": 1500}, "torchtitan": {"tokens_per_second": 1000}}
    keep(tmp_path, "b", "tokens_per_second", speeds)
    times = {"titanlite": {"command_seconds": 50}, "TRL, best": {"command_seconds": 200}}
    keep(tmp_path, "c", "command_seconds", times)
    sweep = {
        "AdamW, poor rate": {"validation_loss": 2.4, "training_seconds": 90},
        "AdamW, best rate": {"validation_loss": 2.0, "training_seconds": 100},
        "Muon, too short": {"validation_loss": 2.1, "training_seconds": 40},
        "Muon, long enough": {"validation_loss": 1.9, "training_seconds": 80},
    }
    keep(tmp_path, "muon-cpu", "training_seconds", sweep)
    page = tmp_path / "performance.md"
    page.write_text(f"Before.\n{report.START}\nstale\n{report.END}\nAfter.\n")

    report.write_report(tmp_path, page)

    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n") and "stale" not in text
    assert "| B, bfloat16 | torchtitan | 1.15x | 1.50x |" in text
    assert "| B, float8 | torchtitan, float8 | 1.3x | not measured |" in text
    assert "| A on Dolly | Unsloth | 2x | not measured |" in text
    assert "| C, answers | TRL, best | 2.9x | 4.00x |" in text
    assert "| Muon, 0.9M parameters, CPU | AdamW | 1.4x | 1.25x |" in text
    assert "| titanlite | 1,500 | 3.000 | 2.500 |" in text and "| lost | failed |" in text
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_the_rate_search_counts_its_last_run():
    """The loss falls with every doubling, so the search uses all of its extra runs."""
    sweep, results = workload("muon-cpu"), {}
    for run in itertools.chain(sweep.runs, sweep.more(results)):
        loss = 1 / run.settings["optimizer.lr"]
        figures = {"validation_loss": loss, "training_seconds": 1}
        results[run.label] = {"settings": run.settings, **figures}
    assert list(results)[-2:] == ["Muon, 0.064, 165 steps", "Muon, 0.064, 120 steps"]


def test_runs_from_several_commands_accumulate_and_outlast_a_kill(tmp_path, monkeypatch):
    def measured(run, *_):
        if run.label == "torchtitan, float8":
            raise KeyboardInterrupt
        return {"tokens_per_second": next(speeds)}

    def command(*labels, gpu="H100"):
        args = compare.parse(["b", "--small", "--only", *labels])
        args.gpu, args.gpu_name = True, gpu
        compare.compare("b", args, tmp_path, saved)

    speeds, saved = itertools.count(1), tmp_path / "b.json"
    monkeypatch.setattr(compare, "measure", measured)
    monkeypatch.setattr(compare, "versions", lambda python, tool: {tool: "1"})
    command("titanlite", "titanlite, float8")
    with pytest.raises(KeyboardInterrupt):
        command("titanlite", "torchtitan", "torchtitan, float8")
    with pytest.raises(SystemExit, match="cannot be compared"):
        command("titanlite", gpu="A100")

    result = json.loads(saved.read_text())
    kept = {label: run["tokens_per_second"] for label, run in result["runs"].items()}
    assert kept == {"titanlite, float8": 2, "titanlite": 3, "torchtitan": 4}
    assert result["versions"] == [{"titanlite": "1"}, {"torchtitan": "1"}]
