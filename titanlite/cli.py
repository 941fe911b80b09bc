"""The `titanlite` command. Each module in `commands/` is a subcommand.

Such a module has a docstring, which is its help, and `run(job, args)`. It may have
`add_arguments(parser)`. With `TAKES_JOB = False` it has `run(args)`.
"""

import argparse
import ast
import importlib
import logging
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from titanlite.config.keys import KEYS, shown
from titanlite.config.load import load_job
from titanlite.config.overrides import refuse_leftovers, split_overrides
from titanlite.config.schema import Job
from titanlite.errors import JobError, printable
from titanlite.launch.ranks import MEETING_FOLDER, find_rank
from titanlite.watch.console import set_up_logging

OVERRIDES = """\
overrides:
  --section.key VALUE or --section.key=VALUE sets any key of the job file. A list is
  comma-separated. A switch is also --compile.enable or --compile.no-enable.
  --unset KEY leaves out a key, or a whole section, that the file sets.
"""


def main(argv: Sequence[str] | None = None) -> int:
    set_up_logging()
    return guarded(lambda: _run_command(list(sys.argv[1:] if argv is None else argv)))


def rank_main(argv: Sequence[str] | None = None) -> Job:
    """The job of `--job.config_file JOB [overrides]`."""
    parser = _parser("python -m titanlite.train", "Train as one rank of a job.")
    args = _parse_job_arguments(parser, sys.argv[1:] if argv is None else argv)
    return _load(args)


def guarded(function: Callable[[], int | None]) -> int:
    """The exit status of `function`. A `JobError` becomes its message, with no traceback."""
    try:
        return function() or 0
    except JobError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return error.status
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would fail again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 1


def _run_command(argv: list[str]) -> int | None:
    files = {path.stem: path for path in sorted(Path(__file__).parent.glob("commands/[a-z]*.py"))}
    parser = _parser("titanlite", "Pretrain and fine-tune Llama and Qwen from one TOML file.")
    parser.usage = "titanlite COMMAND JOB.toml [overrides]"
    parser.epilog = _keys_help()
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="name")
    for name, path in files.items():
        # Read, not imported: only the chosen command pays for its imports.
        about = ast.get_docstring(ast.parse(path.read_bytes())) or ""
        commands.add_parser(name, help=about.partition("\n")[0])
    name = parser.parse_args(argv[:1] or ["--help"]).name

    command = importlib.import_module(f"titanlite.commands.{name}")
    parser = _parser(f"titanlite {name}", command.__doc__)
    if hasattr(command, "add_arguments"):
        command.add_arguments(parser)
    if not getattr(command, "TAKES_JOB", True):
        return command.run(parser.parse_args(argv[1:]))
    args = _parse_job_arguments(parser, argv[1:])
    return command.run(_load(args), args)


def _load(args: argparse.Namespace) -> Job:
    rank = find_rank().rank
    set_up_logging(rank, shown=rank == 0)
    if MEETING_FOLDER in os.environ:  # Our launcher has given the job file's notices already.
        logging.getLogger("titanlite.config").setLevel(logging.ERROR)
    return load_job(args.job_file, args.overrides)


def _parser(program: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        program,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def _parse_job_arguments(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> argparse.Namespace:
    parser.add_argument("job_file", nargs="?", metavar="JOB.toml", help="or --job.config_file")
    parser.epilog = _keys_help()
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


def _keys_help() -> str:
    lines = [OVERRIDES]
    for name, key in KEYS.items():
        default = "" if key.default in (None, "", [], {}) else f" (default: {shown(key.default)})"
        lines.append(f"  --{name}  {key.takes}{default}")
        lines += textwrap.wrap(
            key.description, 88, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines)
