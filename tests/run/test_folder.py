import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from titanlite.config.defaults import with_lora_defaults
from titanlite.config.load import job_from
from titanlite.config.objectives import with_objective_defaults
from titanlite.config.schema import MixPart
from titanlite.errors import JobError
from titanlite.models.source import open_model
from titanlite.run.checkpoints import catalog
from titanlite.run.checkpoints import identity as identities
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.folder import RunFolder


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"):
        monkeypatch.delenv(name, raising=False)


def make_job(**sections):
    document = {
        "job": {"dump_folder": "run"},
        "model": {"name": "llama3", "flavor": "debugmodel"},
        "training": {"dataset": "python_docs", "steps": 10},
    }
    job = with_lora_defaults(job_from(document).updated(**sections))
    return with_objective_defaults(job, "next_token")


def identity(job, data="tokens"):
    model = job.model.model_copy(update={"pretrained": None})
    return identities.identity(job, open_model(model).architecture, data=data)


def run(job, step=5, data="tokens"):
    """Leaves what a run leaves, without tensors."""
    with RunFolder(job).claim(identity(job, data)):
        with Path(job.job.dump_folder, "metrics.jsonl").open("a") as metrics:
            metrics.write(f"{step}\n")
        if job.checkpoint.enable:
            path = RunFolder(job).checkpoints / f"step-{step}"
            path.mkdir(parents=True)
            progress = {"job": job.model_dump(), "identity": identity(job, data)}
            Saved(path, step, None, True, progress, {}, 0).write_manifest(path)


def pinned(job):
    return RunFolder(job).pinned_job()


def steps(folder="run"):
    return list(catalog.steps_in(Path(folder, "checkpoint")))


def test_logging_layout_paths_and_more_steps_are_the_same_job():
    run(make_job(lr_scheduler={"warmup_steps": 1}))
    same = make_job(
        metrics={"log_freq": 3},
        parallelism={"tensor_parallel_degree": 2},
        checkpoint={"interval": 7},
        training={"steps": 100, "local_batch_size": 1, "dataset": "moved.jsonl"},
        lr_scheduler={"warmup_steps": 3},
    )
    run(same, step=6)
    assert steps() == [5, 6]
    assert Path("run/metrics.jsonl").read_text() == "5\n6\n"


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({"optimizer": {"lr": 0.5}}, "optimizer.lr: 0.0003 there, 0.5 here"),
        ({"debug": {"seed": 1}}, "debug.seed: 0 there, 1 here"),
        ({"training": {"seq_len": 8}}, "training.seq_len: 2048 there, 8 here"),
        ({"lr_scheduler": {"warmup_steps": 4}}, "lr_scheduler.warmup_steps"),
        ({"model": {"config": {"rope_theta": 5.0}}}, "model.config.rope_theta"),
        ({"lora": {"rank": 4}}, "lora.rank: None there, 4 here"),
    ],
)
def test_another_jobs_checkpoint_is_refused_with_what_differs(changes, line):
    run(make_job())
    with pytest.raises(JobError, match=r"job\.dump_folder.*job\.restart") as refusal:
        run(make_job(**changes), step=6)
    assert line in str(refusal.value)
    assert steps() == [5] and Path("run/metrics.jsonl").read_text() == "5\n"


def test_other_data_is_refused_with_the_keys_that_may_be_why():
    run(make_job())
    with pytest.raises(JobError, match=r"tokens differ\n +data\.text: None there, 'x' here"):
        run(make_job(data={"text": "x"}), data="other tokens")


def test_a_starting_checkpoint_counts_by_content_and_may_be_deleted():
    for name, text in [("a", "1"), ("copy", "1"), ("b", "2")]:
        Path(name).mkdir()
        Path(name, catalog.MANIFEST).write_text(text)
    run(make_job(checkpoint={"initial_load_path": "a"}), step=1)
    with pytest.raises(JobError, match="initial_load_path"):
        run(make_job(checkpoint={"initial_load_path": "b"}), step=2)
    run(make_job(checkpoint={"initial_load_path": "copy"}), step=2)
    shutil.rmtree("a")
    run(make_job(checkpoint={"initial_load_path": "a"}), step=3)


def test_what_a_run_pinned_is_remembered_unless_it_is_given_or_restarted():
    pins = {"data": {"date": "2020-01-02", "revision": "abc"}, "training": {"global_batch_size": 6}}
    run(make_job(**pins))
    assert pinned(make_job()) == make_job(**pins)
    assert pinned(make_job(data={"date": "2021-01-01"})).data.date == "2021-01-01"
    assert pinned(make_job(training={"dataset": "a/b"})).data.revision is None
    assert pinned(make_job(job={"restart": True})).data.date is None


def test_a_validation_set_keeps_its_revision_while_it_is_the_same_set():
    run(make_job(validation={"dataset": "a/b", "revision": "abc"}))
    for dataset, revision in [("a/b", "abc"), ("a/c", None)]:
        job = pinned(make_job(validation={"dataset": dataset}))
        assert job.validation.revision == revision


def test_a_damaged_checkpoint_never_starts_the_run_again():
    run(make_job())
    Path("run/checkpoint/step-5", catalog.MANIFEST).unlink()
    with pytest.raises(JobError, match=r"step-5 is damaged.*job\.restart"):
        run(make_job(), step=1)
    run(make_job(job={"restart": True}), step=1)
    assert steps() == [1]


def test_restart_moves_each_old_run_to_a_folder_of_its_own():
    for step in (1, 2, 3):
        run(make_job(job={"restart": True}, debug={"seed": step}), step)
    assert (steps("run.1"), steps("run.2"), steps()) == ([1], [2], [3])
    assert not Path("run.3").exists()


def test_a_requeued_job_restarts_once(monkeypatch):
    run(make_job(), step=9)
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    for requeues in (1, 2):  # The first attempt died before it reached the folder.
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(requeues))
        run(pinned(make_job(job={"restart": True})), step=requeues)
    assert (steps("run.1"), steps()) == ([9], [1, 2])


@pytest.mark.parametrize("folder", [".", "..", "outputs", "data"])
def test_restart_moves_no_folder_that_is_more_than_a_run(folder, monkeypatch):
    for name in ("work/outputs/other_run", "work/data"):
        Path(name).mkdir(parents=True)
    monkeypatch.chdir("work")
    Path("data/rows.jsonl").touch()
    job = make_job(job={"dump_folder": folder}, training={"dataset": "data/rows.jsonl"})
    run(job)
    with pytest.raises(JobError, match="holds more than a run"):
        run(job.updated(job={"restart": True}), step=1)
    assert steps(folder) == [5]


def test_results_of_a_run_without_checkpoints_are_moved_aside():
    job = make_job(checkpoint={"enable": False})
    run(job, step=1)
    Path("run/export").mkdir()
    run(job, step=2)
    assert Path("run/metrics.1.jsonl").read_text() == "1\n"
    assert Path("run/metrics.jsonl").read_text() == "2\n"
    assert Path("run/export.1").is_dir()


def test_restart_refuses_to_leave_checkpoints_behind():
    job = make_job(checkpoint={"folder": "../elsewhere"})
    run(job)
    with pytest.raises(JobError, match="checkpoints are elsewhere"):
        run(job.updated(job={"restart": True}))


def test_a_users_own_job_file_in_the_folder_is_kept():
    Path("job.toml").write_text("# mine")
    run(make_job(job={"dump_folder": "."}))
    assert Path("job.1.toml").read_text() == "# mine"


HOLDS_THE_FOLDER = """
import sys
from titanlite.config.schema import Job
from titanlite.run.folder import RunFolder
with RunFolder(Job(job={"dump_folder": "run"})).claim({}):
    print("torch" in sys.modules, flush=True)
    sys.stdin.read()
"""


def test_two_live_runs_cannot_share_a_folder_and_a_killed_one_frees_it():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_FOLDER], **pipes) as other:
        assert other.stdout.readline() == b"False\n"
        for restart in (False, True):
            with pytest.raises(JobError, match="Another run is using run"):
                run(make_job(job={"restart": restart}))
        other.kill()
    run(make_job())


@pytest.mark.parametrize(
    "start",
    [
        {"model": {"pretrained": "run/export"}},
        {"model": {"pretrained": "link"}},
        {"lora": {"adapter": "run/adapter"}},
    ],
)
def test_a_run_never_replaces_what_it_starts_from(start):
    Path("run/export").mkdir(parents=True)
    Path("run/adapter").mkdir()
    Path("link").symlink_to("run/export")
    with pytest.raises(JobError, match="which it starts from"):
        run(make_job(**start))


@pytest.mark.parametrize(
    ("settings", "saved", "checkpoints"),
    [
        ({}, [], 1.25),  # One save, and the export.
        ({"interval": 1}, [], 3),  # Two kept and one being written.
        ({"interval": 1, "keep_best": True}, [], 4),
        ({"interval": 1, "keep_latest_k": 0}, [], 10.25),
        ({"interval": 1}, [4, 5], 1),
    ],
)
def test_a_disk_too_small_for_the_run_is_refused(monkeypatch, settings, saved, checkpoints):
    job, usage = make_job(checkpoint=settings), shutil.disk_usage(".")
    for step in saved:
        run(job, step)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=checkpoints * 400))
    RunFolder(job).check_disk(job.training.steps, 400, 100)
    RunFolder(job.updated(checkpoint={"enable": False})).check_disk(
        job.training.steps, 10**9, 10**9
    )
    with pytest.raises(JobError, match="keep_latest_k"):
        RunFolder(job).check_disk(job.training.steps, 401, 100)


@pytest.mark.parametrize(
    "sections",
    [
        {"data": {"mix": [MixPart(dataset="run/mine.jsonl")]}},
        {"data": {"chat_template": "run/mine.jsonl"}},
        {"training": {"dataset": "c4", "dataset_path": "run/mine.jsonl"}},
        {"training": {"dataset": "*/mine.js*"}},
        {"validation": {"dataset": "run/link.jsonl"}},
    ],
)
def test_restart_moves_nothing_that_the_job_reads(sections):
    run(make_job())
    Path("run/mine.jsonl").touch()
    Path("outside.jsonl").touch()
    Path("run/link.jsonl").symlink_to("../outside.jsonl")
    with pytest.raises(JobError, match="holds more than a run"):
        run(make_job(job={"restart": True}, **sections))
    assert Path("run/mine.jsonl").exists()


def test_two_runs_cannot_share_a_checkpoint_folder_but_a_moved_run_keeps_it(tmp_path):
    shared = {"folder": str(tmp_path / "shared")}
    first, second = (make_job(job={"dump_folder": name}, checkpoint=shared) for name in "ab")
    with RunFolder(first).claim({}), pytest.raises(JobError, match=r"using .*checkpoint\.folder"):
        run(second)
    run(first)
    with pytest.raises(JobError, match="belong to the run in a"):
        run(second, step=6)
    shutil.rmtree("b")
    Path("a").rename("b")
    run(second, step=6)
    assert list(catalog.steps_in(tmp_path / "shared")) == [5, 6]


def test_a_run_cannot_save_among_another_runs_checkpoints():
    run(make_job(checkpoint={"enable": False}))
    with pytest.raises(JobError, match="belong to the run in"):
        run(make_job(job={"dump_folder": "b"}, checkpoint={"folder": "../run/checkpoint"}))
