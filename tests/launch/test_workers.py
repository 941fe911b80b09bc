"""The launcher with real processes, whose ranks run a few lines in place of training."""

import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from tests.launch.processes import PATIENCE_SECONDS, finish, is_running, wait_until

PROGRAM = """
import os, signal, subprocess, sys, time
from pathlib import Path
from titanlite.arguments import guarded
from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite import launcher
from titanlite.launch import ranks, workers
from titanlite.launch.signals import StopRequest, log

def ready(*others):
    Path(f"draft-{rank}").write_text(" ".join(map(str, [os.getpid(), *others])))
    Path(f"draft-{rank}").rename(f"ready-{rank}")

def work():
BODY

rank = ranks.find_rank().rank
if ranks.started_as_rank():
    sys.exit(launcher.run_as_rank(Job(), work))
workers.GRACE_SECONDS = float(os.environ["GRACE"])
sys.exit(guarded(lambda: workers.run_workers([sys.executable, __file__], 2, {})))
"""

SAVES_WHEN_ASKED = """
with StopRequest() as stop:
    ready()
    while not stop.requested:
        time.sleep(0.01)
    time.sleep(0.3 * rank)
    Path(f"saved-{rank}").touch()
return 75
"""


@pytest.fixture
def launch(start, tmp_path):
    def launch(body, grace=0.1, **variables):
        program = tmp_path / "program.py"
        program.write_text(PROGRAM.replace("BODY", textwrap.indent(textwrap.dedent(body), "    ")))
        return start(sys.executable, program, GRACE=grace, **variables)

    return launch


def pids_once_ready(folder):
    files = [folder / f"ready-{rank}" for rank in (0, 1)]
    wait_until(lambda: all(map(Path.exists, files)), "the ranks to start")
    return [int(pid) for file in files for pid in file.read_text().split()]


@pytest.mark.parametrize(("log_rank", "shown"), [("", "0"), ("1", "1"), ("0,1", "01")])
def test_only_the_ranks_in_log_rank_are_heard(launch, log_rank, shown):
    status, output = finish(launch("os.write(2, str(rank).encode())", LOG_RANK=log_rank))
    assert (status, sorted(output)) == (0, list(shown))


def test_ranks_get_torchruns_variables_and_meet_in_a_file_that_does_not_stay(launch, tmp_path):
    body = """
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
    values = [*map(os.getenv, names), ranks.find_rank().init_method]
    Path(str(rank)).write_text(" ".join(values))
    """
    assert finish(launch(body)) == (0, "")
    first, second = ((tmp_path / rank).read_text().split() for rank in "01")
    assert second[:5] == ["1", "1", "2", "2", "127.0.0.1"]
    assert first[2:] == second[2:]
    assert first[6].startswith("file://")
    assert not Path(first[6].removeprefix("file://")).parent.exists()


def test_an_error_that_all_ranks_have_is_shown_once(launch):
    assert finish(launch("raise JobError('bad data')", grace=60)) == (2, "error: bad data\n")


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("raise JobError('bad shard')", 2, "error: rank 1: bad shard"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("os.write(2, b'last words'); os._exit(3)", 1, "rank 1: exited with status 3.\nlast words"),
        ("signal.raise_signal(signal.SIGKILL)", 1, "rank 1: ended by SIGKILL"),
    ],
)
def test_one_hidden_ranks_failure_is_shown_and_ends_the_rest(launch, fault, status, message):
    code, output = finish(launch(f"if rank == 0: time.sleep(600)\n{fault}"))
    assert code == status
    assert message in output


def test_the_cause_is_shown_and_not_the_lost_connection_that_came_of_it(launch):
    body = """
    if rank == 0:
        raise RuntimeError("Connection closed by peer [127.0.0.1]:1234")
    time.sleep(0.2)
    raise JobError("bad shard")
    """
    assert finish(launch(body, grace=60)) == (2, "error: rank 1: bad shard\n")


def test_a_rank_that_hangs_after_its_error_is_not_waited_for(launch):
    body = """
    import atexit
    atexit.register(time.sleep, 600)
    raise JobError("bad data")
    """
    assert finish(launch(body))[0] == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_reaches_every_rank_and_the_slowest_is_waited_for(launch, tmp_path, number):
    launcher = launch(SAVES_WHEN_ASKED)
    pids_once_ready(tmp_path)
    os.killpg(launcher.pid, number)  # the whole group, as a terminal does it
    assert finish(launcher) == (75, "Stopping after this step.\n")
    assert len(list(tmp_path.glob("saved-*"))) == 2


def test_a_signal_that_is_repeated_while_the_ranks_exit_leaves_the_status(launch):
    body = """
    import atexit
    atexit.register(signal.raise_signal, signal.SIGTERM)
    with StopRequest():
        return 75
    """
    assert finish(launch(body)) == (75, "")


def test_the_ranks_save_though_the_reader_of_the_log_has_gone(launch, tmp_path):
    body = SAVES_WHEN_ASKED.replace("    time.sleep(0.3 * rank)", "    log.info('saving')")
    launcher = launch(body)
    pids_once_ready(tmp_path)
    launcher.stdout.close()
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait(PATIENCE_SECONDS) == 75
    assert len(list(tmp_path.glob("saved-*"))) == 2


def test_a_second_ctrl_c_stops_at_once(launch, tmp_path):
    launcher = launch(SAVES_WHEN_ASKED.replace("return 75", "time.sleep(600)"))
    pids = pids_once_ready(tmp_path)
    os.killpg(launcher.pid, signal.SIGINT)
    wait_until((tmp_path / "saved-1").exists, "the first Ctrl-C to arrive")
    os.killpg(launcher.pid, signal.SIGINT)
    assert finish(launcher)[0] == 1
    wait_until(lambda: not any(map(is_running, pids)), "the ranks to end")


def test_a_signal_before_there_is_anything_to_save_says_so(launch, tmp_path):
    launcher = launch("ready(); time.sleep(600)")
    pids_once_ready(tmp_path)
    launcher.terminate()
    assert finish(launcher) == (1, "error: Stopped during start-up, with nothing to save.\n")


def test_nothing_that_a_rank_started_outlives_a_killed_launcher(launch, tmp_path):
    launcher = launch("ready(subprocess.Popen(['sleep', '600']).pid); time.sleep(600)")
    pids = pids_once_ready(tmp_path)
    assert all(map(is_running, pids))
    launcher.kill()
    wait_until(lambda: not any(map(is_running, pids)), "the ranks and their children to end")
