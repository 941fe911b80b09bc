import logging
import pkgutil
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.config.conftest import SMALLEST
from titanlite import arguments, cli, commands
from titanlite.config.keys import KEYS
from titanlite.errors import RunError


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "job.toml").write_text(SMALLEST)
    return str(tmp_path / "job.toml")


def test_help_keys_lists_every_key(capsys):
    assert cli.main(["--help-keys"]) == 0
    text = capsys.readouterr().out
    assert all(f"--{name} " in text for name in KEYS)


@pytest.mark.parametrize("name", ["", *(m.name for m in pkgutil.iter_modules(commands.__path__))])
def test_help_starts_with_an_example_and_fits_two_screens(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*name.split(), "--help"])
    text = capsys.readouterr().out
    _usage, _summary, example, *_ = text.split("\n\n")
    assert f"titanlite {name}" in example and len(text.splitlines()) <= 60


def test_the_version_is_printed(capsys):
    assert cli.main(["--version"]) == 0
    assert re.fullmatch(r"titanlite \d+\.\d+\S*\n", capsys.readouterr().out)


def test_a_mistyped_key_stops_every_command_before_any_heavy_import(job_file):
    script = """
import sys
from pathlib import Path
from titanlite import cli
cli.main(["--version"]) # It imports every command, as --help does.
for path in Path(cli.__file__).parent.glob("commands/[a-z]*.py"):
    if "TAKES_JOB" not in path.read_text():
        prompt = ["--prompt", "hi"] * (path.stem == "generate")
        assert cli.main([path.stem, sys.argv[1], "--training.stepz", "1", *prompt]) == 2
print(sorted({"torch", "datasets", "pyarrow", "wandb", "huggingface_hub"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script, job_file], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "[]", done.stderr
    assert "The nearest is training.steps" in done.stderr


def test_overrides_and_a_commands_options_mix_in_any_order(job_file, monkeypatch):
    seen = SimpleNamespace()
    monkeypatch.setattr(
        "titanlite.commands.plan.run", lambda job, args: vars(seen).update(job=job, args=args)
    )
    words = ["--data.text", "a b", "--compile.enable", job_file, "--json", "--debug.seed", "3"]
    assert cli.main(["plan", *words]) == 0
    assert (seen.job.data.text, seen.job.compile.enable, seen.job.debug.seed) == ("a b", True, 3)
    assert seen.args.json
    assert arguments.rank_main(["--job.config-file", job_file, *seen.args.overrides]) == seen.job


def test_a_missing_job_file_is_a_short_message(capsys):
    assert cli.main(["plan"]) == 2
    assert cli.main(["plan", "nowhere.toml"]) == 2
    assert capsys.readouterr().err.splitlines() == [
        "error: Name a job file: titanlite plan JOB.toml. `titanlite init` writes one.",
        "error: Cannot read the job file nowhere.toml: No such file or directory.",
    ]


def test_a_run_that_fails_has_status_one(capsys):
    def fail():
        raise RunError("The disk is full.")

    assert arguments.guarded(fail) == 1
    assert capsys.readouterr().err == "error: The disk is full.\n"


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ({"LOG_RANK": "1"}, True),
        ({"RANK": "0", "LOCAL_RANK": "0"}, True),
        ({"RANK": "1", "LOCAL_RANK": "1"}, False),
        ({"RANK": "0", "LOCAL_RANK": "0", "TITANLITE_MEETING_FOLDER": "/tmp"}, False),
    ],
)
def test_one_process_gives_the_job_files_notices(job_file, capsys, monkeypatch, variables, shown):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("WORLD_SIZE", "2")
    arguments.rank_main([job_file, "--validation.freq=3"])
    logging.getLogger("titanlite.config").setLevel(logging.NOTSET)
    cli.set_up_logging()
    assert bool(capsys.readouterr().err) == shown
