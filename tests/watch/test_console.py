import io
import logging
import re
import sys

import pytest

from titanlite.arguments import guarded
from titanlite.errors import JobError
from titanlite.launch.ranks import shown_ranks
from titanlite.watch import console
from titanlite.watch.console import progress, set_up_logging
from titanlite.watch.display import display
from titanlite.watch.summary import show_summary

log = logging.getLogger("titanlite.test")

USERS_TEXT = "[bold]notes[/] :smile: {0} %s " + "long " * 30 + "end"


def record(step, elapsed, **more):
    speed = {"tokens_per_second": 12345.6, "mfu": 41.26, "memory_gib": 17.04}
    return {"step": step, "loss": 2.5, "elapsed": elapsed, **speed, **more}


def visible(screen):
    return re.sub(r"\x1b\[[0-9;?]*\w|\r", "", screen.getvalue()).replace("\xa0", " ")


def test_a_message_is_one_line_of_standard_error_as_it_was_written(capsys):
    set_up_logging()
    log.warning("%s", USERS_TEXT)
    assert capsys.readouterr() == ("", f"warning: {USERS_TEXT}\n")


@pytest.mark.parametrize(
    ("log_rank", "expected"),
    [("", "error: [rank 1] bad\n"), ("0, 1", "[rank 1] news\nerror: [rank 1] bad\n")],
)
def test_a_rank_shows_only_errors_unless_it_is_in_log_rank(capsys, monkeypatch, log_rank, expected):
    monkeypatch.setenv("LOG_RANK", log_rank)
    set_up_logging(rank=1, shown=1 in shown_ranks())
    log.info("news")
    log.error("bad")
    assert capsys.readouterr().err == expected


def test_a_log_rank_that_is_not_numbers_is_named(monkeypatch):
    monkeypatch.setenv("LOG_RANK", "first")
    with pytest.raises(JobError, match="LOG_RANK is 'first'"):
        set_up_logging(rank=1, shown=1 in shown_ranks())


def test_the_summary_is_a_line_for_each_label_in_a_log(capsys):
    show_summary({"model": "tiny", "description": USERS_TEXT})
    assert capsys.readouterr().err == f"model        tiny\ndescription  {USERS_TEXT}\n"


def test_the_summary_loses_nothing_on_a_narrow_terminal(terminal):
    screen = terminal(40)
    show_summary({"folder": "/a" * 50, "description": USERS_TEXT})
    assert max(map(len, visible(screen).splitlines())) <= 40
    expected = f"folder{'/a' * 50}description{USERS_TEXT}"
    assert "".join(visible(screen).split()) == "".join(expected.split())


def test_progress_in_a_log_is_a_line_now_and_then(capsys, monkeypatch):
    clock = iter(range(0, 100, 4))
    monkeypatch.setattr(console, "monotonic", lambda: next(clock))
    with progress("tokenizing", 7000, "rows") as advance:
        for _ in range(7):
            advance(1000)
    assert capsys.readouterr().err.splitlines() == [
        "tokenizing: 3,000 of 7,000 rows, 0:00:16 left",
        "tokenizing: 6,000 of 7,000 rows, 0:00:04 left",
    ]


def test_progress_on_a_terminal_needs_no_total(terminal):
    screen = terminal(80)
    with progress("reading [data].csv", None, "rows") as advance:
        advance(1500)
    assert "reading [data].csv" in visible(screen)
    assert "1,500 rows" in visible(screen)


def test_a_log_gets_plain_lines_whose_time_left_leaves_out_the_first_step(capsys):
    with display(first_step=0, total_steps=100) as write:
        write({"step": 0, "validation_loss": 3.0, "validation_accuracy": 0.25})
        write(record(1, elapsed=600, mfu=None))
        write(record(2, elapsed=602))
    assert [line.split("  ", 1)[1] for line in capsys.readouterr().err.splitlines()] == [
        "step   0/100  validation loss 3.0000  accuracy 25.0%",
        "step   1/100  loss 2.5000  12,346 tokens/s  17.0 GiB",
        "step   2/100  loss 2.5000  12,346 tokens/s  MFU 41.3%  17.0 GiB  0:03:16 left",
    ]


@pytest.mark.parametrize("width", [30, 80, 200])
def test_the_bar_shows_every_figure_at_any_width(terminal, width):
    screen = terminal(width)
    with display(first_step=40, total_steps=100) as write:
        write(record(49, elapsed=10))
        write(record(50, elapsed=12))
    for figure in ("50%", "loss 2.5000", "12,346 tokens/s", "MFU 41.3%", "17.0 GiB", "0:01:40"):
        assert figure in visible(screen)


def test_a_terminal_escape_in_a_name_is_spelled_out(capsys, monkeypatch):
    def refuse():
        raise JobError(name)

    name = "é\x1b]0;title\x07\r\x9b\udce9.jsonl"
    set_up_logging()
    # pytest would put the raw name in its report, which its workers cannot send.
    monkeypatch.setattr(logging.getLogger("titanlite"), "propagate", False)
    show_summary({"Data": name})
    guarded(refuse)
    spelled = r"é\x1b]0;title\x07\r\x9b\udce9.jsonl"
    assert capsys.readouterr().err == f"Data  {spelled}\nerror: {spelled}\n"


def test_text_that_the_locale_cannot_write_is_escaped(monkeypatch):
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "ascii"))
    set_up_logging()
    print("café", end="", flush=True)
    assert written.getvalue() == rb"caf\xe9"
