"""Plot the loss, validation loss and throughput of one or more runs.

    titanlite plot outputs/first outputs/second --output compared.png

It reads each run's metrics.jsonl, so it also works on a run that is still training.
"""

import argparse
from pathlib import Path

from titanlite.errors import JobError, printable

TAKES_JOB = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="FOLDER", help="a run's dump_folder")
    parser.add_argument(
        "-o", "--output", type=Path, help="the picture (default: plot.png in the first folder)"
    )


def run(args: argparse.Namespace) -> None:
    from titanlite.watch.chart import draw_runs

    figure = draw_runs(args.runs)
    output = args.output or args.runs[0] / "plot.png"
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, format=output.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise JobError(f"Cannot write {output}: {error}. Name another with --output.") from None
    print(printable(str(output)))
