"""What every entry point does: read a job from the command line, and end with an exit status."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence

from titanlite.config.load import load_job
from titanlite.config.overrides import refuse_leftovers, split_overrides
from titanlite.config.schema import Job
from titanlite.errors import JobError, printable
from titanlite.launch.ranks import MEETING_FOLDER, find_rank
from titanlite.watch.console import set_up_logging

OVERRIDES = """\
overrides:
  --section.key VALUE sets any key of the job file; `titanlite --help-keys` lists them.
  Separate a list's items with commas. A switch is --compile.enable or --compile.no-enable.
  --unset KEY removes a key, or a whole section, that the file sets.
"""


def rank_main(argv: Sequence[str] | None = None) -> Job:
    """Load the job named by `--job.config_file JOB [overrides]`, torchtitan's command line."""
    parser = new_parser("python -m titanlite.train", "Train as one rank of a job.")
    args = parse_job_arguments(parser, sys.argv[1:] if argv is None else argv)
    return job_of(args)


def guarded(function: Callable[[], int | None]) -> int:
    """Call `function` and return the exit status. A `JobError` is printed without a traceback."""
    try:
        return function() or 0
    except JobError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return error.status
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Python would fail again when it flushes stdout.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 1


def job_of(args: argparse.Namespace) -> Job:
    rank = find_rank().rank
    set_up_logging(rank, shown=rank == 0)
    if MEETING_FOLDER in os.environ:  # Our launcher has printed the job file's notices already.
        logging.getLogger("titanlite.config").setLevel(logging.ERROR)
    return load_job(args.job_file, args.overrides)


def new_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        program,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def parse_job_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    parser.add_argument(
        "job_file",
        nargs="?",
        metavar="JOB.toml",
        help="the job file; --job.config_file also names it",
    )
    parser.epilog = OVERRIDES
    overrides, others = split_overrides(argv)
    args, unknown = parser.parse_known_args(others)
    named = [word for word in overrides if word.replace("-", "_").startswith("__job.config_file=")]
    if named:
        unknown += [args.job_file] if args.job_file else []
        args.job_file = named[-1].partition("=")[2]
    if not args.job_file:
        raise JobError(f"Name a job file: {parser.prog} JOB.toml. `titanlite init` writes one.")
    refuse_leftovers(unknown)
    args.overrides = [word for word in overrides if word not in named]
    return args
