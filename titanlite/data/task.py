"""What the training rows decide: the objective, if the job names none, and a classifier's classes.

Both are found before anything is tokenized.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial

from titanlite.cache import remembered
from titanlite.config.objectives import (
    ON_PAIRS,
    is_users_own,
    objective_faults,
    stated_name,
    with_objective_defaults,
)
from titanlite.config.schema import DataFormat, Job
from titanlite.data.examples.classes import ClassReader
from titanlite.data.examples.columns import usual_names
from titanlite.data.examples.encoder import Encoder, naming
from titanlite.data.examples.groups import GroupEncoder
from titanlite.data.examples.preferences import holds_a_pair
from titanlite.data.examples.refusals import verdict_column
from titanlite.data.examples.task import Kind, Task
from titanlite.data.reading.sources import C4_SPLITS, Source, training_sources
from titanlite.data.tokenizers.tokenizer import Tokenizer
from titanlite.errors import JobError

MOST_CLASSES = 2**16
ENOUGH_ROWS = 100  # With fewer, it means little that most rows have a label of their own.


def with_objective(job: Job, sources: Sequence[Source] | None = None) -> Job:
    """The job with its objective's name, settings, classes and learning rate filled in.

    `sources` are the job's training sets, if the caller has opened them already.
    """
    name = stated_name(job)
    if name is None:
        pair, verdict = _first_rows(job, sources)
        if verdict and not pair:
            raise JobError(
                f"{verdict} is true or false, which can mean several things. Set objective.name "
                'to "kto" if it marks good and bad answers, to "classify" to predict it from the '
                'text, or to "next_token" to train on the text alone.'
            )
        name = "dpo" if pair else "next_token"
        if faults := [f"{key}: {why}" for key, why in objective_faults(job, name)]:
            raise JobError("\n".join(faults))
    return with_labels(with_objective_defaults(job, name), sources)


def with_labels(job: Job, sources: Sequence[Source] | None = None) -> Job:
    """For a classifier, fill `objective.labels` from the training rows. Numbers sort by value."""
    if job.objective.name != "classify" or job.objective.labels is not None:
        return job
    places: dict[str, str] = {}
    sources = sources or training_sources(job)
    for source in sources:
        key = [source.name, source.content, source.files_hash, source.format.label]
        places = remembered("classes", key, partial(_find_labels, source)) | places
    spellings: dict[str, str] = {}
    for label in places:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")
        if (other := spellings.setdefault(plain, label)) != label:
            raise JobError(
                f"{places[label]} has the label {label!r}, and {places[other]} has {other!r}. If "
                "they are one class, spell them the same; a template such as data.label = "
                '"{{ label | lower }}" can do that. If they are two, '
                "list every class in objective.labels."
            )
    if len(places) < 2:
        found = [f"a single class, {label!r} (first: {where})" for label, where in places.items()]
        raise JobError(
            f"The training rows of {sources[0].name} have {found[0] if found else 'no labels'}. A "
            "classifier needs two or more. Check that data.label reads the right column."
        )
    numbers = all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in places)
    return job.updated(objective={"labels": sorted(places, key=float if numbers else str)})


def task_of(
    job: Job, positions: int | None = None, sources: Sequence[Source] | None = None
) -> Task:
    """`positions` is the number of the model's learned positions, if it has such."""
    name = job.objective.name or "next_token"
    kinds: dict[str, Kind] = {"kto": "verdicts", "classify": "classes"}
    kind: Kind = "pairs" if name in ON_PAIRS else kinds.get(name, "tokens")
    if is_users_own(name):  # It gets pairs if that is what the rows hold.
        implied = stated_name(job.updated(objective={"name": None}))
        if implied == "dpo" or (implied is None and _first_rows(job, sources)[0]):
            kind = "pairs"
            if not job.data.isolate_documents:
                raise JobError("data.isolate_documents: pairs are always isolated. Remove the key.")
    return Task(kind, name, tuple(job.objective.labels or ()), job.training.seq_len, positions)


def encoder_of(
    task: Task, format: DataFormat, tokenizer: Tokenizer | None, vocab_size: int
) -> Encoder:
    return (GroupEncoder if task.grouped else Encoder)(format, tokenizer, vocab_size, task)


def encoder_for(
    job: Job,
    format: DataFormat,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    positions: int | None = None,
) -> Encoder:
    """The encoder of one of the job's sets."""
    return encoder_of(task_of(job, positions), format, tokenizer, vocab_size)


def _first_rows(job: Job, sources: Sequence[Source] | None) -> tuple[bool, str]:
    """Whether any set starts with a pair, and the place of a true-or-false label, if one does."""
    if job.training.dataset in C4_SPLITS:  # This is known without the network.
        return False, ""
    found = []
    for source in sources or training_sources(job):
        # The answer is kept for a run without a network. Hashing a file would slow `preview` down.
        files = [[file.name, file.stamp, file.options.changed()] for file in source.files]
        key = [source.commit, files, source.side]
        found.append(remembered("first rows", key, partial(_first_row, source)))
    return any(pair for pair, _ in found), next((where for _, where in found if where), "")


def _first_row(source: Source) -> tuple[bool, str]:
    for values, where in source.rows():
        column = verdict_column(usual_names(values))
        return holds_a_pair(values), f"{where}: `{column}`" if column else ""
    return False, ""


def _find_labels(source: Source) -> dict[str, str]:
    """Each label of a set, with the place of the first row that has it."""
    reader, places, rows = ClassReader(source.format), dict[str, str](), 0
    for values, where in (source if source.streaming else source.downloading()).rows():
        with naming(where):
            label = reader.label(values)
        rows += 1
        if label:
            places.setdefault(label, where)
        if len(places) > MOST_CLASSES:
            break
    if not rows:
        raise source.no_rows()
    if len(places) > MOST_CLASSES or (rows >= ENOUGH_ROWS and len(places) > rows / 2):
        label, where = places.popitem()
        raise JobError(
            f"{rows:,} rows of {source.name} have {len(places) + 1:,} different labels, such as "
            f"{label!r:.60} in {where}, so these look like ids, scores or free text. Check that "
            "data.label reads the right column, or list the classes in objective.labels."
        )
    return places
