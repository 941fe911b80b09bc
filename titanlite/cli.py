"""The `titanlite` command line. Each module in `commands/` is a subcommand.

A command module defines `run(job, args)` and may define `add_arguments(parser)`. One that sets
`TAKES_JOB = False` defines `run(args)` instead. Its docstring is its `--help`: a one-line summary,
then an example. `titanlite --help` imports every command, so they import torch inside functions.
"""

import argparse
import importlib
import importlib.metadata
import logging
import os
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from types import ModuleType

from titanlite import commands
from titanlite.config.keys import KEYS, shown
from titanlite.config.load import load_job
from titanlite.config.overrides import refuse_leftovers, split_overrides
from titanlite.config.schema import Job
from titanlite.errors import JobError, printable
from titanlite.launch.ranks import MEETING_FOLDER, find_rank
from titanlite.watch.console import set_up_logging

ABOUT = """\
Pretrain and fine-tune Llama and Qwen from one TOML file.

    titanlite init debug_model
    titanlite train train_configs/debug_model.toml --training.steps 20
"""
OVERRIDES = """\
overrides:
  --section.key VALUE sets any key of the job file; `titanlite --help-keys` lists them.
  Separate a list's items with commas. A switch is --compile.enable or --compile.no-enable.
  --unset KEY removes a key, or a whole section, that the file sets.
"""


def main(argv: Sequence[str] | None = None) -> int:
    set_up_logging()
    return guarded(lambda: _run_command(list(sys.argv[1:] if argv is None else argv)))


def rank_main(argv: Sequence[str] | None = None) -> Job:
    """Load the job named by `--job.config_file JOB [overrides]`, torchtitan's command line."""
    parser = _parser("python -m titanlite.train", "Train as one rank of a job.")
    args = _parse_job_arguments(parser, sys.argv[1:] if argv is None else argv)
    return _load(args)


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


def _run_command(argv: list[str]) -> int | None:
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    if not argv or argv[0] not in names:
        _run_without_command(argv, names)
        return 0
    command = _command(argv[0])
    parser = _parser(f"titanlite {argv[0]}", command.__doc__)
    if hasattr(command, "add_arguments"):
        command.add_arguments(parser)
    if not getattr(command, "TAKES_JOB", True):
        return command.run(parser.parse_args(argv[1:]))
    args = _parse_job_arguments(parser, argv[1:])
    return command.run(_load(args), args)


def _run_without_command(argv: list[str], names: list[str]) -> None:
    """Print the help, the version or the keys, or say that there is no such command."""
    parser = _parser("titanlite", ABOUT)
    parser.usage = "titanlite COMMAND [JOB.toml] [options] [overrides]"
    parser.epilog = f"`titanlite COMMAND --help` describes one command.\n\n{OVERRIDES}"
    parser.add_argument("--help-keys", action="store_true", help="list every key of a job file")
    parser.add_argument("--version", action="store_true", help="print titanlite's version")
    listed = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in names:
        listed.add_parser(name, help=(_command(name).__doc__ or "").partition("\n")[0])
    args = parser.parse_args(argv[:1] or ["--help"])
    print(f"titanlite {importlib.metadata.version('titanlite')}" if args.version else _keys_help())


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"{commands.__name__}.{name}")


def _load(args: argparse.Namespace) -> Job:
    rank = find_rank().rank
    set_up_logging(rank, shown=rank == 0)
    if MEETING_FOLDER in os.environ:  # Our launcher has printed the job file's notices already.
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


def _keys_help() -> str:
    lines = [OVERRIDES]
    for name, key in KEYS.items():
        default = "" if key.default in (None, "", [], {}) else f" (default: {shown(key.default)})"
        lines.append(f"  --{name}  {key.takes}{default}")
        lines += textwrap.wrap(
            key.description, 88, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines)
