"""Starts one machine's ranks, passes signals to them, and passes back their status and errors.

torchrun cannot do this for us: it kills its workers 30 s after a signal, too soon to save a large
model, turns every status into 1, leaves them running when it is killed, and listens on the network.
"""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from titanlite.errors import JobError, RestartRanks, RunError
from titanlite.files import write_text
from titanlite.launch.ranks import (
    MEETING_FOLDER,
    Rank,
    rank_variables,
    shown_ranks,
    thread_variables,
)
from titanlite.launch.signals import STOPPED, StopRequest

GRACE_SECONDS = 3
"""How long the other ranks get, after one has failed, to close their files and report errors."""

# This shell leads the ranks' process group. Its stdin closes when the launcher exits, even after
# kill -9. It then kills the ranks and every process that they have started.
GUARD = 'trap "" HUP INT TERM USR1; read -r _; rm -rf "$0"; kill -s KILL 0'

LOST_A_PEER = re.compile(
    r"Lost the connection to |(closed|reset) by peer|"
    r"Broken pipe|Connection refused|ncclRemoteError"
)


def run_workers(command: list[str], count: int, variables: dict[str, str]) -> int:
    """Run `command` as `count` ranks. Return 0 or 75, or raise the error that ended them."""
    shown = shown_ranks()
    variables = {"MASTER_PORT": _free_port(), **os.environ, **variables}
    ranks: list[subprocess.Popen[bytes]] = []

    def forward_signal() -> None:
        for rank in ranks:
            rank.send_signal(signal.SIGTERM)

    with _guarded_group() as (group, folder):
        for index in range(count):
            rank = Rank(index, index, count, count)
            own = rank_variables(rank) | thread_variables(rank) | {MEETING_FOLDER: str(folder)}
            own["MASTER_PORT"] = variables["MASTER_PORT"]
            with (folder / f"output-{index}").open("wb") as hidden:
                process = subprocess.Popen(
                    command,
                    env=variables | own,
                    stdin=subprocess.DEVNULL,
                    stdout=None if index in shown or index == 0 else hidden,
                    stderr=None if index in shown else hidden,
                    # Outside the terminal's process group, a rank gets Ctrl-C only through us.
                    preexec_fn=lambda: os.setpgid(0, group),
                )
            ranks.append(process)
        with StopRequest(forward_signal) as stop:
            _wait(ranks, folder)
        errors = _errors(ranks, folder)
    for process in ranks:  # A killed rank holds its device and locks until it is reaped.
        process.wait()
    if stop.requested and any(rank.returncode == -signal.SIGTERM for rank in ranks):
        raise RunError("Stopped during start-up, with nothing to save.")
    restarts = [message for status, message in errors.values() if status == RestartRanks.status]
    if restarts and not stop.requested:
        raise RestartRanks(restarts[0])  # The other ranks' errors only follow from this one.
    if errors:
        raise _one_error(errors, count)
    return max(rank.returncode for rank in ranks)


def reporting_to_launcher(rank: int, work: Callable[[], int | None]) -> int:
    """Call `work` and return its exit status.

    Under our launcher, an error is written to a file instead of being printed, so that the launcher
    can show it once if several ranks have the same.
    """
    if MEETING_FOLDER not in os.environ:
        return work() or 0
    try:
        return work() or 0
    except JobError as error:
        status, message = error.status, str(error)
    except Exception:
        status, message = 1, traceback.format_exc()
    write_text(Path(os.environ[MEETING_FOLDER], f"error-{rank}"), json.dumps([status, message]))
    return status


@contextmanager
def _guarded_group() -> Iterator[tuple[int, Path]]:
    """A process group and a folder, neither of which outlives this block or this process."""
    folder = tempfile.mkdtemp(prefix="titanlite-")
    with subprocess.Popen(
        ["/bin/sh", "-c", GUARD, folder], stdin=subprocess.PIPE, preexec_fn=os.setpgrp
    ) as guard:
        yield guard.pid, Path(folder)


def _wait(ranks: list[subprocess.Popen[bytes]], folder: Path) -> None:
    """Wait until all ranks have exited, or until the grace period after a failure is over."""
    deadline = None
    while None in [rank.poll() for rank in ranks]:
        if deadline is None and _errors(ranks, folder):
            deadline = time.monotonic() + GRACE_SECONDS
        if deadline and time.monotonic() > deadline:
            return
        time.sleep(0.05)


def _errors(ranks: list[subprocess.Popen[bytes]], folder: Path) -> dict[int, tuple[int, str]]:
    """The exit status and message of each failed rank, even of one that hangs while exiting."""
    errors = {}
    for index, rank in enumerate(ranks):
        report, code = folder / f"error-{index}", rank.returncode
        if report.exists():
            errors[index] = tuple(json.loads(report.read_text()))
        elif code not in (None, 0, STOPPED):
            output = (folder / f"output-{index}").read_text(errors="replace").splitlines()
            errors[index] = (code, "\n".join([_describe(code), *output[-20:]]))
    return errors


def _describe(code: int) -> str:
    if code > 0:
        return f"exited with status {code}."
    hint = " The machine may be out of memory." if -code == signal.SIGKILL else ""
    return f"ended by {signal.Signals(-code).name}.{hint}"


def _one_error(errors: dict[int, tuple[int, str]], count: int) -> JobError:
    """Combine the ranks' errors. Drop duplicates, and those that only report a lost connection."""
    causes = {rank: e for rank, e in errors.items() if not LOST_A_PEER.search(e[1])} or errors
    ranks_of = defaultdict(list)
    for rank, (_, message) in causes.items():
        ranks_of[message.rstrip()].append(str(rank))
    text = "\n".join(
        message if len(ranks) == count else f"rank {', '.join(ranks)}: {message}"
        for message, ranks in ranks_of.items()
    )
    bad_job = any(status == JobError.status for status, _ in causes.values())
    return JobError(text) if bad_job else RunError(text)


def _free_port() -> str:
    """A MASTER_PORT for XLA's libraries. The ranks themselves meet through a file."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])
