"""The errors that end a command with a short message instead of a traceback."""

import re

# Control characters other than tab and newline, those that reverse the text's direction, and the
# surrogates that stand for a file name's undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class JobError(Exception):
    """A bad job, data or model. The message says what is wrong, where, and what to do."""

    status = 2


class RunError(JobError):
    """A valid job that had to stop, because of a full disk or a diverged loss, for example."""

    status = 1


class RestartRanks(RunError):
    """A rank asks our launcher to stop every rank and start them again, with a smaller plan."""

    status = 76


def printable(text: str) -> str:
    """Spell out what a terminal would obey. Messages quote file names and data from anywhere."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
