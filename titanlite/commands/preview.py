"""Show the first examples as training sees them, with the trained tokens highlighted.

    titanlite preview job.toml --rows 5

The rows come in file order, before shuffling and packing. A mix shows that many rows of each set.
"""

import argparse
import itertools
import json
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from titanlite.config.schema import Job
from titanlite.errors import JobError, printable

if TYPE_CHECKING:
    from titanlite.data.examples.encoder import Example
    from titanlite.data.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

OPEN, CLOSE = "⟦", "⟧"
CONTEXT_TOKENS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rows", type=int, default=3, metavar="N", help="how many rows to show (default: 3)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print each example's ids and labels as a JSON line"
    )


def run(job: Job, args: argparse.Namespace) -> None:
    from titanlite.data.examples.encoder import Encoder
    from titanlite.data.examples.tally import RowTally
    from titanlite.data.reading.sources import training_sources
    from titanlite.run.open_inputs import open_inputs

    if args.rows < 1:
        raise JobError(f"--rows {args.rows}: expected 1 or more.")
    inputs = open_inputs(job)
    console = Console(soft_wrap=True, no_color=job.metrics.disable_color_printing or None)
    for source in training_sources(inputs.job):
        encoder = Encoder(source.format, inputs.tokenizer, inputs.architecture.vocab_size)
        rows = list(itertools.islice(source.rows(), min(args.rows, sys.maxsize)))
        if not rows:
            raise source.no_rows()
        tally = RowTally()
        for whole in encoder.encode(rows, tally):
            where = rows[whole.row].where
            example = _truncated(whole, where, job.training.seq_len, source.format.truncate)
            if args.json:
                ids, labels = example.input_ids.tolist(), example.labels.tolist()
                print(json.dumps({"input_ids": ids, "labels": labels}))
            else:
                heading = _heading(example, where, len(whole.input_ids))
                text = _highlighted(example, inputs.tokenizer)
                console.print(Segments([heading, Segment("\n"), *text, Segment("\n\n")]))
        if notes := tally.summary():
            log.warning("%s: read %d of its rows%s.", source.name, len(rows), notes)


def _truncated(example: "Example", where: str, seq_len: int, truncate: bool) -> "Example":
    length = len(example.input_ids)
    if example.splittable or length <= seq_len:
        return example
    if truncate:
        return example._replace(
            input_ids=example.input_ids[:seq_len], labels=example.labels[:seq_len]
        )
    log.warning(
        f"{where} has {length:,} tokens, more than training.seq_len = {seq_len}. "
        "To train on it, raise that or set data.truncate = true."
    )
    return example


def _heading(example: "Example", where: str, full_length: int) -> Segment:
    length, trained = len(example.input_ids), int((example.labels >= 0).sum())
    facts = [f"{length:,} tokens", f"{trained:,} {OPEN}trained{CLOSE}"]
    facts += [f"cut from {full_length:,}"] if full_length > length else []
    return Segment(printable(f"{where}: {', '.join(facts)}"), Style(bold=True))


def _highlighted(example: "Example", tokenizer: "Tokenizer | None") -> Iterator[Segment]:
    """Trained text gets brackets as well as colour, so that it can be told apart in a file."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))

    ids, start = example.input_ids.tolist(), 0
    for trained, labels in itertools.groupby((example.labels >= 0).tolist()):
        stop = start + len(list(labels))
        # Decoded alone, the tokens would lose their leading space.
        context = ids[max(0, start - CONTEXT_TOKENS) : start]
        text = printable(decode(context + ids[start:stop])[len(decode(context)) :])
        if trained:
            yield Segment(OPEN + text + CLOSE, Style(color="green"))
        else:
            yield Segment(text, Style(dim=True))
        start = stop
