"""Print the trained model's answer to a prompt or to a row of data.

    titanlite generate job.toml --prompt "How do I resume a run?"

It always takes the likeliest next token, unless you give --temperature, --top-k or --top-p.
For a classifier it prints the predicted label and each label's probability, and for a reward model
the score.
"""

import argparse
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from titanlite.config.schema import Job
from titanlite.errors import JobError, printable
from titanlite.run.choose_checkpoint import add_step_argument, chosen_checkpoint

if TYPE_CHECKING:
    from titanlite.data.examples.encoder import Encoder
    from titanlite.data.reading.rows import Row
    from titanlite.run.inputs import Inputs

log = logging.getLogger(__name__)

SAMPLED_ROWS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    question = parser.add_mutually_exclusive_group(required=True)
    question.add_argument("--prompt", metavar="TEXT", help="the user's message, used as it is")
    question.add_argument("--row", metavar="JSON", type=_row, help="a row of the job's data")
    add_step_argument(parser)
    add = parser.add_argument
    add("--max-new-tokens", type=_number(int, 1), default=256, metavar="N", help="default: 256")
    add("--temperature", type=_number(float, 0), metavar="T", help="divide the logits by this")
    add("--top-k", type=_number(int, 1), metavar="K", help="sample among the K likeliest tokens")
    add(
        "--top-p",
        type=_number(float, 0, 1),
        metavar="P",
        help="sample among the likeliest tokens whose probabilities add up to P",
    )
    add("--seed", type=_number(int, 0, 2**63), help="repeat a sample (default: a new one)")


def run(job: Job, args: argparse.Namespace) -> None:
    from titanlite.models.generate import Sampling, generate
    from titanlite.run.export.tokens import generation_config
    from titanlite.run.loading import load_for_inference
    from titanlite.run.open_inputs import open_inputs

    inputs = open_inputs(job)
    if inputs.tokenizer is None:
        raise JobError("Generating text needs a tokenizer. Name one in model.hf_assets_path.")
    if inputs.architecture.score_labels:
        _print_scores(inputs, args)
        return
    prompt = _prompt_ids(inputs, args.prompt, args.row)
    positions = inputs.architecture.learned_positions
    if positions and len(prompt) > positions:
        raise JobError(
            f"The prompt has {len(prompt):,} tokens, but this model has only {positions:,} "
            "positions. Shorten it."
        )
    if len(prompt) >= (context := inputs.architecture.max_position_embeddings):
        log.warning("The prompt's %d tokens fill the model's context of %d.", len(prompt), context)
    decoder = load_for_inference(inputs, chosen_checkpoint(inputs, args.step))
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    stops = generation_config(inputs)["eos_token_id"]
    tokens = generate(decoder, inputs.architecture.windows, prompt, stops, sampling)
    count = _print_as_they_come(islice(tokens, args.max_new_tokens), inputs.tokenizer.decode)
    if count == args.max_new_tokens:
        log.warning("Cut off at --max-new-tokens %d, before the model had finished.", count)
    elif positions and len(prompt) + count > positions:
        log.warning("Cut off at the last of the model's %d positions.", positions)


def _print_scores(inputs: "Inputs", args: argparse.Namespace) -> None:
    """Print a reward model's score, or a classifier's label and then every label's probability."""
    from titanlite.data.examples.groups import GroupEncoder
    from titanlite.models.generate import scores
    from titanlite.run.export.tokens import encoders
    from titanlite.run.loading import load_for_inference

    def encode(encoder: "Encoder") -> list[int]:
        assert isinstance(encoder, GroupEncoder)
        return encoder.encode_scored(args.prompt, args.row)

    ids = _with_first_fitting(encoders(inputs), encode)
    outputs = scores(load_for_inference(inputs, chosen_checkpoint(inputs, args.step)), ids)
    if inputs.job.objective.name == "reward":
        print(f"{outputs.item():.4f}")
        return
    labels = map(printable, inputs.architecture.score_labels or [])
    ranked = sorted(zip(outputs.softmax(0).tolist(), labels, strict=True), key=lambda p: -p[0])
    print(ranked[0][1], *(f"  {share:.4f}  {label}" for share, label in ranked), sep="\n")


def _prompt_ids(inputs: "Inputs", prompt: str | None, row: dict[str, Any] | None) -> list[int]:
    from titanlite.run.export.tokens import encoders

    first, *_ = every = encoders(inputs)
    if row is None:
        return first.encode_prompt(prompt, like=_typical_row(inputs.job, first))
    return _with_first_fitting(every, lambda encoder: encoder.encode_prompt(row=row))


def _with_first_fitting(
    encoders: "list[Encoder]", encode: "Callable[[Encoder], list[int]]"
) -> list[int]:
    """In a mix, use the first set whose templates fit. If none does, report the first's error."""
    for encoder in encoders:
        with suppress(JobError):
            return encode(encoder)
    return encode(encoders[0])


def _typical_row(job: Job, encoder: "Encoder") -> "Row | None":
    """A training row with the commonest system message, or None if the job's templates suffice.

    The row also shows whether a prompt starts a document or is a user's message.
    """
    from titanlite.data.reading.rows import Row
    from titanlite.data.reading.sources import C4_SPLITS, named_sets

    format = job.data.mix[0] if job.data.mix else job.data
    fixed_system = "{" not in (format.system or "")
    if format.text is not None or (format.prompt is not None and fixed_system):
        return None
    if job.training.dataset in C4_SPLITS:
        return Row({"text": ""}, job.training.dataset)
    try:
        source = named_sets(job.updated(data={"mix": job.data.mix[:1]}))[0]
        rows = list(islice(source.rows(), SAMPLED_ROWS))
    except JobError:
        log.warning(
            "The training data cannot be read, so the prompt is taken as a user's message, without "
            "the data's system message. To give a whole conversation or a document, use --row."
        )
        return None
    systems = [encoder.system_prompt(row) for row in rows]
    commonest = Counter(systems).most_common(1)
    return rows[systems.index(commonest[0][0])] if rows else None


def _print_as_they_come(tokens: Iterator[int], decode: Callable[[list[int]], str]) -> int:
    ids, printed = [], 0
    for token in tokens:
        ids.append(token)
        text = decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may span tokens.
        print(text[printed:], end="", flush=True)
        printed = max(printed, len(text))
    print(decode(ids)[printed:])
    return len(ids)


def _row(text: str) -> dict[str, Any]:
    from titanlite.data.reading.json_files import parse_json  # As in training, 1.50 stays 1.50.

    with suppress(ValueError):
        if isinstance(row := parse_json(text), dict):
            return row
    raise argparse.ArgumentTypeError(f"""expected an object like '{{"name": "x"}}', not {text}""")


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            limit = f"{least} or more" if most == math.inf else f"{least} to {most}"
            raise argparse.ArgumentTypeError(f"expected {limit}, not {text}")
        return value

    return number
