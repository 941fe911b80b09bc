"""Turn each row into one group of examples, for the objectives that compare or classify.

    a pair        the prompt and the chosen answer, then the prompt and the rejected one
    a KTO row     the prompt and its answer, then the prompt and another row's answer
    a classifier  the text alone

A group is returned as a single `Example` that holds its examples one after the other. So it is
cached, shuffled, packed and held out as a whole, by the code that does so for conversations.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from titanlite.cache import digest
from titanlite.config.schema import DataFormat
from titanlite.data.batch import IGNORE
from titanlite.data.examples.classes import ClassReader, usual_label
from titanlite.data.examples.columns import RowError
from titanlite.data.examples.encoder import Draft, Encoder, Example, Group, check_unicode, naming
from titanlite.data.examples.messages import Conversation
from titanlite.data.examples.preferences import PreferenceReader
from titanlite.data.examples.shapes import Exchange
from titanlite.data.examples.tally import RowTally
from titanlite.data.examples.task import Task
from titanlite.data.reading.rows import Row
from titanlite.data.tokenizers.tokenizer import Tokenizer

MOST_LABELS_SHOWN = 20
IDENTICAL = "the chosen and the rejected answer are identical"


class _UnusableRowError(Exception):
    """A row that is well formed, but teaches nothing. A few of them are left out."""


class _Members(NamedTuple):
    """The examples of one row's group, and its `Batch.values`."""

    examples: list[Example]
    value: float


class GroupEncoder(Encoder):
    def __init__(
        self, format: DataFormat, tokenizer: Tokenizer | None, vocab_size: int, task: Task
    ) -> None:
        super().__init__(format, tokenizer, vocab_size, task)
        self._classes = ClassReader(format)
        self._preferences = PreferenceReader(format, vocab_size, task)
        self._shapes = self._classes if task.kind == "classes" else self._preferences
        self._class_numbers = {usual_label(name): n for n, name in enumerate(task.labels)}

    @cached_property
    def fingerprint(self) -> str:
        task, format = self.task, self._format
        cuts = format.truncate or task.kind == "verdicts"
        settings = format.model_dump(include={"chosen", "rejected", "label", "truncate"})
        shape = [task.kind, task.scores_last_token, task.labels, task.positions]
        return digest([super().fingerprint, settings, shape, task.seq_len if cuts else None])

    def encode(self, rows: Sequence[Row], tally: RowTally | None = None) -> list[Example]:
        """The group of each row, in order. Unusable rows give none, and are counted in `tally`."""
        counted, unread = RowTally(len(rows)), set[str]()
        drafts: list[Draft] = []
        numbers: list[int] = []
        values: dict[int, float] = {}
        unusable: dict[int, str] = {}
        for number, row in enumerate(rows):
            try:
                with naming(row.where):
                    own, values[number] = self._row_drafts(row.values, unread, counted)
                    check_unicode("".join(draft.text for draft in own))
            except _UnusableRowError as error:
                unusable[number] = str(error)
                continue
            drafts += own
            numbers += [number] * len(own)
        groups = {number: _Members([], value) for number, value in values.items()}
        for example in self._examples(drafts, numbers):
            groups[example.row].examples.append(example)

        kept = []
        for number, (examples, value) in groups.items():
            if _are_equal(examples):
                unusable[number] = IDENTICAL
            elif fitting := self._fitting(examples, rows[number].where, counted):
                kept.append(_Members(fitting, value))
        if unusable:
            first, counted.unusable = min(unusable), len(unusable)
            counted.first_unusable = f"{rows[first].where}: {unusable[first]}"
        if tally:
            counted.unread = list(unread)
            tally.add(counted)
        if self.task.kind == "verdicts":
            kept = self._with_mismatched(kept)
        return [self._joined(members) for members in kept]

    def encode_scored(self, prompt: str | None = None, row: dict | None = None) -> list[int]:
        """The tokens that a score head reads, for a plain text or for a row that needs no label."""
        draft: Draft | None
        with naming("--prompt" if row is None else "--row"):
            if row is None or self.task.kind == "classes":
                text = (prompt or "") if row is None else self._classes.read(row, set()).text
                draft = Draft(self._without_bos(text), None, needs_bos_and_eos=True)
            else:
                draft = self._answer_draft(self._preferences.read(row, set()), set())
            if draft is None or not draft.text.strip():
                raise RowError("the text to score is empty.")
            check_unicode(draft.text)
            [example] = self._examples([draft], [0])
            if not self._format.truncate:
                self._check_positions(example)
        limit = min(self.task.positions or self.task.seq_len, self.task.seq_len)
        return example.input_ids[: limit if self._format.truncate else None].tolist()

    def _row_drafts(
        self, values: dict[str, Any], unread: set[str], tally: RowTally
    ) -> tuple[list[Draft], float]:
        if self.task.kind == "classes":
            text = self._without_bos(self._classes.read(values, unread).text)
            label = self._classes.label(values)
            if not (label and text.strip()):
                raise _UnusableRowError(f"the {'text' if label else 'label'} is empty")
            return [Draft(text, None, needs_bos_and_eos=True)], self._class_number(label)
        answers, value = self._preferences.judged(values, unread)
        tally.unprompted += self._has_empty_prompt(answers[0])
        if answers[1:] == answers[:1]:
            raise _UnusableRowError(IDENTICAL)
        drafts, names = [], ["chosen answer", "rejected answer"] if answers[1:] else ["answer"]
        for name, answer in zip(names, answers, strict=True):
            if (draft := self._answer_draft(answer, unread)) is None:
                raise _UnusableRowError(f"the {name} is empty")
            drafts.append(draft)
        return drafts, value

    def _class_number(self, label: str) -> int:
        if label not in self._class_numbers:
            known = ", ".join(map(repr, self.task.labels[:MOST_LABELS_SHOWN]))
            more = " and others" * (len(self.task.labels) > MOST_LABELS_SHOWN)
            raise RowError(
                f"the label {label!r:.60} is not one of the classes that training has: {known}"
                f"{more}. Correct or remove the row, or list every class in objective.labels."
            )
        return self._class_numbers[label]

    def _answer_draft(self, answer: Exchange | Conversation, unread: set[str]) -> Draft | None:
        """The text of an answer after its prompt, or None if the answer is empty."""
        drafts = self._drafts(answer, train_all=False, unread=unread)
        if not drafts:
            return None
        draft = drafts[-1]
        assert isinstance(draft, Draft)
        if self.task.scores_last_token and not draft.needs_bos_and_eos:
            # A reward model is given the conversation as Transformers' template call writes it.
            conversation = answer.conversation if isinstance(answer, Exchange) else answer
            self._remove_bos_and_stops(conversation.messages)
            return draft._replace(text=self._planner.whole_text(conversation))
        if len(drafts) > 1:
            raise RowError(
                "the answer has several turns, and the chat template rewrites the earlier ones, so "
                "it cannot be scored as one text. Make a row for each turn."
            )
        return draft

    def _examples(self, drafts: list[Draft], rows: list[int]) -> list[Example]:
        if not self.task.scores_last_token:
            examples = self._tokenize([*drafts], rows)
            for example in examples:
                example.labels[0] = IGNORE  # No token of the same example predicts the first one.
            return examples
        # Transformers adds no stop token to a classifier's text. TRL adds one to a reward model's.
        stop = [self._eos] if self.task.kind == "pairs" else []
        examples, texts = [], self.tokenizer.encode_batch([draft.text for draft in drafts])
        for draft, ids, row in zip(drafts, texts, rows, strict=True):
            if draft.needs_bos_and_eos:
                ids = np.concatenate([self._bos, ids, stop]).astype(np.int32)
            examples.append(Example(ids, np.full_like(ids, IGNORE), False, row))
        return examples

    def _check_positions(self, example: Example) -> None:
        if self.task.positions and len(example.input_ids) > self.task.positions:
            raise RowError(
                f"the text has {len(example.input_ids):,} tokens, but the model has only "
                f"{self.task.positions:,} positions. Shorten it, or set data.truncate = true."
            )

    def _fitting(self, examples: list[Example], where: str, tally: RowTally) -> list[Example]:
        """The examples, cut to fit if the job allows it. None are left if that loses an answer."""
        if not self._format.truncate:
            with naming(where):
                for example in examples:
                    self._check_positions(example)
            return examples
        seq_len, lengths = self.task.seq_len, [len(example.input_ids) for example in examples]
        if self.task.kind == "verdicts":  # Its mismatched example needs the prompt and one token.
            lengths.append(_answer_start(examples[0]) + 1)
        # The longer example is cut first, but to no less than half of the sequence.
        limit = max(seq_len // 2, seq_len - min(lengths)) if lengths[1:] else seq_len
        limit = min(limit, self.task.positions or limit)
        if max(lengths) <= limit:
            return examples
        cut = [e._replace(input_ids=e.input_ids[:limit], labels=e.labels[:limit]) for e in examples]
        answered = self.task.scores_last_token or all((e.labels != IGNORE).any() for e in cut)
        if answered and not _are_equal(cut):
            tally.cut += 1
            return cut
        tally.cut_away += 1
        tally.first_cut_away = tally.first_cut_away or where
        return []

    def _with_mismatched(self, rows: list[_Members]) -> list[_Members]:
        """Add KTO's second example: each prompt with the answer of the row before it, cut to fit.

        Rows with the same prompt often follow each other, and are passed over.
        """
        own = [examples[0] for examples, _ in rows]
        prompts = [example.input_ids[: _answer_start(example)] for example in own]
        different = (
            n for n in reversed(range(len(own))) if not np.array_equal(prompts[n], prompts[0])
        )
        donor, result = next(different, None), []
        for n, (example, prompt) in enumerate(zip(own, prompts, strict=True)):
            if n and not np.array_equal(prompt, prompts[n - 1]):
                donor = n - 1
            other = n - 1 if donor is None else donor
            room = self.task.seq_len - len(example.input_ids)
            room = min(room, self.task.positions or room) - len(prompt)
            answer = slice(len(prompts[other]), len(prompts[other]) + max(room, 1))
            mismatched = example._replace(
                input_ids=np.concatenate([prompt, own[other].input_ids[answer]]),
                labels=np.concatenate([np.full_like(prompt, IGNORE), own[other].labels[answer]]),
            )
            result.append(_Members([example, mismatched], rows[n].value))
        return result

    def _joined(self, members: _Members) -> Example:
        ids = np.concatenate([example.input_ids for example in members.examples])
        labels = np.concatenate([example.labels for example in members.examples])
        first = members.examples[0]
        own_length = len(first.input_ids if self.task.kind == "verdicts" else ids)
        group = Group(len(first.input_ids), members.value, own_length)
        return Example(ids, labels, False, first.row, group)


def _answer_start(example: Example) -> int:
    return int(np.argmax(example.labels != IGNORE))


def _are_equal(examples: list[Example]) -> bool:
    return len(examples) == 2 and np.array_equal(examples[0].input_ids, examples[1].input_ids)
