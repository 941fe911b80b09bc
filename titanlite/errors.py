"""The faults that end a command with a short message instead of a traceback."""


class JobError(Exception):
    """A bad job, data or model. The message says what is wrong, where, and what to do."""

    status = 2


class RunError(JobError):
    """A sound job that could not go on: a full disk, a diverged loss, no memory left."""

    status = 1


class RestartRanks(RunError):
    """A rank asks our launcher to stop every rank and start them again, with a smaller plan."""

    status = 76
