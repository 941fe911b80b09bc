"""Accuracy, F1 and the confusion matrix on the validation set, for jobs that predict a label.

A classifier's prediction is its highest score. Where the label is trained as an answer, it is the
label that greedy generation would write. To find that without generating, each prompt is followed
by every label in turn, and the one whose tokens are all the likeliest is taken.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from titanlite.data.batch import IGNORE, Batch
from titanlite.data.corpus import Corpus, own_slots
from titanlite.data.packing import PackedSequence
from titanlite.run.trainer import Trainer

OTHER = "(other)"  # The prediction of a model that would write none of the labels.
# Answers are taken for labels if they are few and short, and each comes twice on average.
MOST_LABELS, MOST_LABEL_TOKENS = 200, 32
TRAINING_SAMPLE = 2000  # Examples that are read for labels that the validation set lacks.

Answer = tuple[int, ...]


class Question(NamedTuple):
    prompt: np.ndarray
    answer: Answer


def label_scores(trainer: Trainer, corpus: Corpus) -> dict[str, Any]:
    """Empty if the job predicts no labels. Every rank must call this."""
    if trainer.job.objective.name == "classify":
        names = trainer.inputs.architecture.score_labels or []
        mine = _classified(trainer, corpus)
    elif trainer.job.objective.name == "next_token" and (found := _labels(trainer, corpus)):
        names, numbers, questions = found
        mine = _answered(trainer, corpus, numbers, questions)
    else:
        return {}
    # The ranks of a TP group have the same predictions.
    gathered = trainer.device.peers.gather(mine if trainer.mesh.tp.rank == 0 else [])
    return summarize(names, chain.from_iterable(gathered))


def summarize(names: list[str], outcomes: Iterable[tuple[int, int]]) -> dict[str, Any]:
    """`outcomes` are pairs of a true and a predicted index in `names`. Predicted -1 is `OTHER`."""
    counts = np.zeros((len(names), len(names) + 1), np.int64)
    for true, predicted in outcomes:
        counts[true, predicted] += 1
    right, support, predictions = counts.diagonal(), counts.sum(1), counts.sum(0)[:-1]
    f1 = 2 * right / np.maximum(support + predictions, 1)
    columns = [*names, OTHER] if counts[:, -1].any() else names
    return {
        "accuracy": float(right.sum() / support.sum()),
        "majority": float(support.max() / support.sum()),
        # As in scikit-learn, a class that neither occurs nor is predicted does not count.
        "macro_f1": float(f1[support + predictions > 0].mean()),
        "per_class": {
            name: {
                "precision": float(right[n] / max(predictions[n], 1)),
                "recall": float(right[n] / max(support[n], 1)),
                "f1": float(f1[n]),
                "support": int(support[n]),
            }
            for n, name in enumerate(names)
        },
        "confusion": {
            name: dict(zip(columns, row, strict=False))
            for name, row in zip(names, counts.tolist(), strict=True)
        },
    }


def _classified(trainer: Trainer, corpus: Corpus) -> list[tuple[int, int]]:
    outcomes: list[tuple[int, int]] = []
    for batch in corpus.validation_batches(*trainer.share):
        predicted = trainer.per_token(batch, lambda head, _: head.scores().argmax(1))
        labels = batch.labels.ravel()
        true, predicted = labels[labels != IGNORE], predicted[labels != IGNORE].astype(np.int64)
        outcomes += zip(true.tolist(), predicted.tolist(), strict=True)
    return outcomes


def _labels(
    trainer: Trainer, corpus: Corpus
) -> tuple[list[str], dict[Answer, int], list[Question]] | None:
    """If the answers are labels: their names, each answer's index in those, and the questions."""
    tokenizer, size = trainer.inputs.tokenizer, trainer.job.training.global_batch_size
    if not (tokenizer and corpus.has_answers and trainer.job.data.isolate_documents):
        return None
    questions = []
    for question in _questions(trainer, corpus.validation_batches(size, 0, 1)):
        if question is None:
            return None
        questions.append(question)
    # At most one epoch, or every answer would seem to repeat.
    steps = corpus.steps_for(size, 1) if corpus.sequences_per_epoch else None
    training = _questions(trainer, islice(corpus.read_batches(size, 0, 1, None), steps))
    seen = Counter(q.answer for q in chain(questions, islice(training, TRAINING_SAMPLE)) if q)
    if len(seen) > min(MOST_LABELS, seen.total() / 2):
        return None
    ends = set(tokenizer.added.values()) | {tokenizer.eos_id}
    texts = {a: tokenizer.decode([t for t in a if t not in ends]).strip() for a in seen}
    names = sorted(set(texts.values()))
    return names, {answer: names.index(text) for answer, text in texts.items()}, questions


def _questions(trainer: Trainer, batches: Iterable[Batch]) -> Iterator[Question | None]:
    """Each example with a trained token. None for one that has more than a single short answer."""
    for batch in batches:
        for place in trainer.examples(batch).slices:
            input_ids, labels = batch.input_ids.ravel()[place], batch.labels.ravel()[place]
            if len(trained := np.flatnonzero(labels != IGNORE)):
                is_label = trained[-1] - trained[0] + 1 == len(trained) <= MOST_LABEL_TOKENS
                answer = tuple(labels[trained].tolist())
                yield Question(input_ids[: trained[0] + 1], answer) if is_label else None


def _answered(
    trainer: Trainer, corpus: Corpus, numbers: dict[Answer, int], questions: list[Question]
) -> list[tuple[int, int]]:
    """Rank 0 reports every question, and the other ranks none."""
    size, seq_len = trainer.job.training.global_batch_size, trainer.job.training.seq_len
    slots, written = own_slots(*trainer.share), []
    packed = _packed_trials(questions, list(numbers), seq_len)
    while taken := list(islice(packed, size)):
        own = taken[slots.start : slots.stop]
        sequences = [_sequence(questions, trials) for trials in own]
        batch = corpus.batch(sequences, len(slots), {}, None)
        wrong = trainer.per_token(batch, lambda head, t: ~head.cross_entropy(t.labels)[1])
        mistakes = trainer.examples(batch).sums(wrong)
        trials = zip(chain.from_iterable(own), mistakes, strict=True)
        written += [(question, numbers[answer]) for (question, answer), n in trials if not n]
    predicted = dict(chain.from_iterable(trainer.device.peers.gather(written)))
    outcomes = [(numbers[q.answer], predicted.get(n, -1)) for n, q in enumerate(questions)]
    return outcomes if trainer.device.peers.leads else []


def _packed_trials(
    questions: list[Question], answers: list[Answer], seq_len: int
) -> Iterator[list[tuple[int, Answer]]]:
    """For each sequence, its pairs of a question's index and an answer to try after it."""
    trials: list[tuple[int, Answer]] = []
    room = seq_len
    for number, question in enumerate(questions):
        for answer in answers:
            length = len(question.prompt) + len(answer) - 1  # The last token is only a label.
            if length > seq_len:
                continue
            if length > room:
                yield trials
                trials, room = [], seq_len
            trials.append((number, answer))
            room -= length
    yield trials


def _sequence(questions: list[Question], trials: list[tuple[int, Answer]]) -> PackedSequence:
    parts = []
    for place, (number, answer) in enumerate(trials):
        prompt = questions[number].prompt
        input_ids = np.array([*prompt, *answer[:-1]])
        labels = np.array([*[IGNORE] * (len(prompt) - 1), *answer])
        parts.append((input_ids, labels, np.arange(len(labels)), np.full(len(labels), place)))
    input_ids, labels, positions, examples = map(np.concatenate, zip(*parts, strict=True))
    return PackedSequence(input_ids, labels, positions, examples)
