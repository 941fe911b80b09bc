from pathlib import Path

from titanlite.backends.hardware import named_hardware
from titanlite.config.load import load_job
from titanlite.config.write import job_toml
from titanlite.models.source import open_model
from titanlite.planning.choose import make_plan


def written_again(job, choices):
    Path("job.toml").write_text(job_toml(job, choices), encoding="utf-8")
    return load_job("job.toml")


def test_a_mix_and_free_tables_load_again_to_the_same_job(load, caplog):
    job = load(
        "model.config = { sliding_window = 'null', rope_scaling = { factor = 2.0 } }\n"
        "[data]\nprompt = 'q'\nresponse = 'a'\ndate = 2025-01-31\n"
        "[[data.mix]]\ndataset = 'one'\nchat_template_kwargs.enable_thinking = false\n"
        "[[data.mix]]\ndataset = 'two'\ntext = 't'"
    )
    assert written_again(job, {}).model_dump() == job.model_dump()
    assert not caplog.messages


def test_running_the_written_job_does_not_restart_the_run(load):
    assert not written_again(load("", "--job.restart"), {}).job.restart


def test_choices_for_the_hardware_are_comments_and_the_global_batch_is_not(load):
    job = load("parallelism.tensor_parallel_degree = 2\ntraining.local_batch_size = 3")
    plan = make_plan(job, open_model(job.model).architecture, named_hardware("8xH100"))
    again = written_again(plan.job, plan.choices)
    assert again.model_dump() == job.updated(training={"global_batch_size": 12}).model_dump()
    assert "[compile]\n# enable = true\n" in Path("job.toml").read_text()
