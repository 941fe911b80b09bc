"""Show the first examples as training sees them, with the trained tokens highlighted.

    titanlite preview job.toml --rows 5

The rows come in file order, before shuffling and packing. A mix shows that many rows of each set.
A pair is shown as its chosen and its rejected example, and a labelled row with its label.
"""

import argparse
import itertools
import json
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from titanlite.config.keys import shown
from titanlite.config.schema import Job
from titanlite.errors import JobError, printable

if TYPE_CHECKING:
    from titanlite.data.examples.encoder import Example
    from titanlite.data.examples.task import Task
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
    from titanlite.data.examples.tally import RowTally
    from titanlite.data.reading.sources import training_sources
    from titanlite.data.task import encoder_of, task_of, with_objective
    from titanlite.run.open_inputs import open_inputs

    if args.rows < 1:
        raise JobError(f"--rows {args.rows}: expected 1 or more.")
    inputs = open_inputs(job)
    model, sources = inputs.architecture, training_sources(inputs.job)
    task = task_of(with_objective(inputs.job, sources), model.learned_positions, sources)
    console = Console(soft_wrap=True, no_color=job.metrics.disable_color_printing or None)
    for source in sources:
        encoder = encoder_of(task, source.format, inputs.tokenizer, model.vocab_size)
        rows = list(itertools.islice(source.rows(), min(args.rows, sys.maxsize)))
        if not rows:
            raise source.no_rows()
        tally = RowTally()
        for whole in encoder.encode(rows, tally):
            where = rows[whole.row].where
            example = _truncated(whole, where, task, source.format.truncate)
            parts, facts = _parts(example, task), _facts(example, task)
            if args.json:
                arrays = {name: _arrays(part) for name, part in parts.items()}
                print(json.dumps(arrays.get("", arrays) | facts))
                continue
            cut = len(whole.input_ids) - len(example.input_ids)
            for name, part in parts.items():
                heading = _heading(part, f"{where}, {name}" if name else where, cut, facts, task)
                text = _highlighted(part, inputs.tokenizer)
                console.print(Segments([heading, Segment("\n"), *text, Segment("\n\n")]))
        if notes := tally.summary():
            log.warning("%s: read %d of its rows%s.", source.name, len(rows), notes)


def _truncated(example: "Example", where: str, task: "Task", truncate: bool) -> "Example":
    length, seq_len = len(example.input_ids), task.seq_len
    if example.splittable or length <= seq_len:
        return example
    if truncate:
        return example._replace(
            input_ids=example.input_ids[:seq_len], labels=example.labels[:seq_len]
        )
    log.warning(
        f"{where} has {length:,} tokens, more than training.seq_len = {seq_len}. "
        + task.advice_for(length)
    )
    return example


def _parts(example: "Example", task: "Task") -> dict[str, "Example"]:
    """A pair's two examples by name, or else the row's own example under an empty name."""
    names = ["chosen", "rejected"] if task.kind == "pairs" else [""]
    parts = dict(zip(names, example.members(), strict=False))
    if example.group and task.scores_last_token:
        for part in parts.values():
            part.labels[-1] = example.group.value if task.kind == "classes" else 0
    return parts


def _facts(example: "Example", task: "Task") -> dict[str, Any]:
    """The label or the margin of the example's row."""
    value = example.group.value if example.group else 0
    if task.kind == "classes":
        return {"label": task.labels[int(value)]}
    if task.kind == "verdicts":
        return {"label": bool(value)}
    return {"margin": value} if value else {}


def _arrays(example: "Example") -> dict[str, Any]:
    return {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}


def _heading(
    example: "Example", where: str, cut: int, facts: dict[str, Any], task: "Task"
) -> Segment:
    length, trained = len(example.input_ids), int((example.labels >= 0).sum())
    verb = "scored" if task.scores_last_token else "trained"
    words = [f"{length:,} tokens", f"{trained:,} {OPEN}{verb}{CLOSE}"]
    words += [f"cut from {length + cut:,}"] if cut else []
    words += [f"{name} {shown(value)}" for name, value in facts.items()]
    return Segment(printable(f"{where}: {', '.join(words)}"), Style(bold=True))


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
