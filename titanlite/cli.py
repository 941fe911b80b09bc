"""The `titanlite` command line. Each module in `commands/` is a subcommand.

A command module defines `run(job, args)` and may define `add_arguments(parser)`. One that sets
`TAKES_JOB = False` defines `run(args)` instead. Its docstring is its `--help`: a one-line summary,
then an example. `titanlite --help` imports every command, so they import torch inside functions.
"""

import importlib
import importlib.metadata
import pkgutil
import sys
import textwrap
from collections.abc import Sequence
from types import ModuleType

from titanlite import commands
from titanlite.arguments import OVERRIDES, guarded, job_of, new_parser, parse_job_arguments
from titanlite.config.keys import KEYS, shown
from titanlite.watch.console import set_up_logging

ABOUT = """\
Pretrain and fine-tune Llama and Qwen from one TOML file.

    titanlite init debug_model
    titanlite train train_configs/debug_model.toml --training.steps 20
"""


def main(argv: Sequence[str] | None = None) -> int:
    set_up_logging()
    return guarded(lambda: _run_command(list(sys.argv[1:] if argv is None else argv)))


def _run_command(argv: list[str]) -> int | None:
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    if not argv or argv[0] not in names:
        _run_without_command(argv, names)
        return 0
    command = _command(argv[0])
    parser = new_parser(f"titanlite {argv[0]}", command.__doc__)
    if hasattr(command, "add_arguments"):
        command.add_arguments(parser)
    if not getattr(command, "TAKES_JOB", True):
        return command.run(parser.parse_args(argv[1:]))
    args = parse_job_arguments(parser, argv[1:])
    return command.run(job_of(args), args)


def _run_without_command(argv: list[str], names: list[str]) -> None:
    """Print the help, the version or the keys, or say that there is no such command."""
    parser = new_parser("titanlite", ABOUT)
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


def _keys_help() -> str:
    lines = [OVERRIDES]
    for name, key in KEYS.items():
        default = "" if key.default in (None, "", [], {}) else f" (default: {shown(key.default)})"
        lines.append(f"  --{name}  {key.takes}{default}")
        lines += textwrap.wrap(
            key.description, 88, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines)
