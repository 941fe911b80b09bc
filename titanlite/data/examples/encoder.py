"""Turn rows into examples: token ids, and which of them are trained."""

import datetime
import difflib
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from titanlite.cache import digest
from titanlite.config.schema import DataFormat
from titanlite.data.batch import IGNORE
from titanlite.data.examples.chat import ChatTemplate, TemplateLimitError
from titanlite.data.examples.columns import RowError
from titanlite.data.examples.labels import Labeller
from titanlite.data.examples.messages import Conversation, Message
from titanlite.data.examples.shapes import (
    STAND_IN,
    Document,
    Exchange,
    Segments,
    Shape,
    ShapeReader,
    system_message,
)
from titanlite.data.examples.tally import RowTally
from titanlite.data.examples.task import TOKENS, Task
from titanlite.data.examples.token_rows import TokenRow
from titanlite.data.examples.turns import TurnPlanner
from titanlite.data.reading.rows import Row
from titanlite.data.tokenizers.load import load_chat_template
from titanlite.data.tokenizers.tokenizer import Span, Tokenizer
from titanlite.errors import JobError

log = logging.getLogger(__name__)


class Group(NamedTuple):
    first_length: int
    """The length of the group's first example. Any further tokens are its second."""
    value: float
    """As `Batch.values`."""
    own_length: int
    """How many of the tokens come from this row alone. KTO's second example does not."""


class Example(NamedTuple):
    input_ids: np.ndarray
    """int32."""
    labels: np.ndarray
    """int32 and not shifted: the id where a token is trained, else `IGNORE`."""
    splittable: bool
    """Whether it is a document, which may continue in the next sequence."""
    row: int = 0
    """Which of the rows given to `Encoder.encode` it was made from."""
    group: Group | None = None
    """If this is set, the arrays hold all examples of the row's group, one after the other."""

    def members(self) -> list["Example"]:
        """The examples of its group, or only itself."""
        first = self.group.first_length if self.group else len(self.input_ids)
        parts = [slice(first), slice(first, None)][: 1 + (first < len(self.input_ids))]
        return [self._replace(input_ids=self.input_ids[p], labels=self.labels[p]) for p in parts]


class Draft(NamedTuple):
    """An example before it is tokenized."""

    text: str
    spans: list[Span] | None
    """The trained characters, or None if all are trained."""
    needs_bos_and_eos: bool
    """A chat template writes its own."""
    splittable: bool = False


class Encoder:
    def __init__(
        self, format: DataFormat, tokenizer: Tokenizer | None, vocab_size: int, task: Task = TOKENS
    ) -> None:
        self.task = task
        self._format, self._tokenizer, self._vocab_size = format, tokenizer, vocab_size
        self._shapes = ShapeReader(format, vocab_size)
        self._date = format.date or datetime.date.today().isoformat()
        self.chat_template = None if task.kind == "classes" else _chosen_template(format, tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._format, self._tokenizer, self._vocab_size, self.task)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RowError("text needs a tokenizer. Name one in model.hf_assets_path.")
        return self._tokenizer

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything but the rows that decides the examples."""
        keys = {"text", "system", "prompt", "response", "chat_template_kwargs", "train_on"}
        settings = [
            self._format.model_dump(include=keys),
            self._tokenizer.fingerprint if self._tokenizer else None,
            self._vocab_size,
            self.chat_template,
            self._date if "strftime_now" in (self.chat_template or "") else None,
        ]
        return digest(settings)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every token that training ends an answer or a document with; an answer's comes first."""
        if self._tokenizer is None:
            return []
        endings = self._planner.stop_tokens if self.chat_template else ()
        return list(dict.fromkeys([*map(self.tokenizer.added.__getitem__, endings), self._eos]))

    def encode(self, rows: Sequence[Row], tally: RowTally | None = None) -> list[Example]:
        """The examples of the rows, in order and however long. The rows are counted in `tally`.

        A conversation may give several examples, and a row without an answer gives none.
        """
        drafts: list[Draft | Example] = []
        row_numbers: list[int] = []
        counted, unread = RowTally(len(rows)), set[str]()
        train_all = self._format.train_on == "all"
        try:
            for number, row in enumerate(rows):
                shape = self._shapes.read(row.values, unread)
                own = self._drafts(shape, train_all, unread)
                if not own:
                    counted.unanswered += 1
                    counted.first_unanswered = counted.first_unanswered or row.where
                counted.unprompted += self._has_empty_prompt(shape)
                counted.split += len(own) > 1 and not isinstance(shape, TokenRow)
                drafts += own
                row_numbers += [number] * len(own)
        except _ROW_FAULTS as error:
            raise _at(row.where, error) from error
        if tally:
            counted.unread = list(unread)
            tally.add(counted)
        try:
            return self._tokenize(drafts, row_numbers)
        except (TypeError, UnicodeError):  # What the tokenizer says to text that is not Unicode.
            for number, draft in zip(row_numbers, drafts, strict=True):
                if isinstance(draft, Draft):
                    with naming(rows[number].where):
                        check_unicode(draft.text)
            raise

    def encode_prompt(
        self, prompt: str | None = None, row: dict | None = None, like: Row | None = None
    ) -> list[int]:
        """The tokens that training puts before the answer to a user's message, or to a row.

        `like` is a training row, whose system message and tools go before `prompt`. If that row
        is a document, `prompt` starts a document.
        """
        with naming("--prompt" if row is None else "--row"):
            if row is None:
                shape = self._shapes.turn(prompt or "", like.values if like else None)
            else:
                shape = self._shapes.question(row)
            draft = self._drafts(shape, train_all=False, unread=set())[-1]
            if isinstance(draft, Example):
                untrained = np.flatnonzero(draft.labels == IGNORE)
                return draft.input_ids[: untrained[-1] + 1 if len(untrained) else None].tolist()
            check_unicode(draft.text)
        start = draft.spans[-1][0] if draft.spans else len(draft.text)
        # The tokens of white space depend on what follows it, so there the stand-in answer stays.
        text = draft.text[:start]
        text += STAND_IN if draft.spans and text[-1:].isspace() else ""
        [(ids, answer)] = self.tokenizer.encode_spans([text], [[(start, len(text))]])
        bos = self._bos if draft.needs_bos_and_eos else []
        return bos + ids[~answer].tolist() or self.stop_ids[-1:]

    def system_prompt(self, row: Row) -> str:
        """The system message that a row is trained with, or an empty string."""
        with naming(row.where):
            return system_message(self._shapes.read(row.values, set()))

    def _has_empty_prompt(self, shape: Shape) -> bool:
        """Whether the chat template would write the user's turns with nothing in them."""
        if isinstance(shape, Exchange):
            return bool(self.chat_template) and not (shape.formatted or shape.prompt.strip())
        messages = shape.messages if isinstance(shape, Conversation) else []
        asked = [message["content"] for message in messages if message["role"] == "user"]
        return bool(asked) and not any(map(str.strip, asked))

    def _drafts(self, shape: Shape, train_all: bool, unread: set[str]) -> Sequence[Draft | Example]:
        if isinstance(shape, Document):
            return [Draft(self._without_stop(self._without_bos(shape.text)), None, True, True)]
        if isinstance(shape, Conversation):
            return self._chat_drafts(shape, train_all, unread)
        if isinstance(shape, Exchange):
            if self.chat_template and not shape.formatted:
                return self._chat_drafts(shape.conversation, train_all, unread)
            prompt, response = self._without_bos(shape.plain_prompt), shape.response
            text = prompt + (response := self._without_stop(response))
            spans = None if train_all else [self._with_space(text, len(prompt), len(text))]
            return [Draft(text, spans, needs_bos_and_eos=True)] if response.strip() else []
        ids, labels, starts = self._segment_tokens(shape) if isinstance(shape, Segments) else shape
        return [
            Example(
                ids[start:stop],
                (ids if train_all else labels)[start:stop],
                splittable=IGNORE not in labels[start + 1 : stop],
            )
            for start, stop in zip([0, *starts], [*starts, len(ids)], strict=True)
        ]

    def _segment_tokens(self, segments: Segments) -> TokenRow:
        texts = [part.text for part in segments.parts]
        check_unicode("".join(texts))
        pieces = self.tokenizer.encode_batch(texts)
        ids = np.concatenate(pieces)
        trained = np.repeat([part.trained for part in segments.parts], list(map(len, pieces)))
        return TokenRow(ids, np.where(trained, ids, np.int32(IGNORE)), [])

    def _chat_drafts(
        self, conversation: Conversation, train_all: bool, unread: set[str]
    ) -> list[Draft]:
        if not self.chat_template:
            if self.tokenizer.chat_template or self._format.chat_template:
                advice = "data.chat is off. Remove `chat = false` from the job."
            else:
                advice = (
                    "the tokenizer has none. Name a file or an instruct model's Hub id in "
                    "data.chat_template."
                )
            raise RowError(f"a conversation needs a chat template, but {advice}")
        messages = conversation.messages
        self._remove_bos_and_stops(messages)
        if not conversation.trained and not train_all:
            if any(message["role"] == "assistant" for message in messages):
                return []
            raise RowError("the conversation has no answer to train on. Remove the row.")
        for index in conversation.trained:
            if _is_empty_answer(messages[index]):
                return []
        self._planner.coverage.note_unread_keys(conversation, unread)
        return [
            Draft(text, [self._with_space(text, *span) for span in spans], False)
            for text, spans in self._planner.texts(conversation, train_all)
        ]

    def _tokenize(self, drafts: list[Draft | Example], row_numbers: list[int]) -> list[Example]:
        texts = [draft for draft in drafts if isinstance(draft, Draft)]
        if texts:
            whole = iter(self.tokenizer.encode_batch([t.text for t in texts if t.spans is None]))
            partial = [(t.text, t.spans) for t in texts if t.spans is not None]
            labelled = iter(self._labeller.label([t for t, _ in partial], [s for _, s in partial]))
            bos, eos = np.array(self._bos, np.int32), np.array([self._eos], np.int32)
        examples = []
        for draft, row in zip(drafts, row_numbers, strict=True):
            if isinstance(draft, Example):
                examples.append(draft._replace(row=row))
                continue
            if draft.spans is None:
                ids = labels = np.concatenate([bos, next(whole), eos])
            else:
                ids, labels = next(labelled)
                if draft.needs_bos_and_eos:
                    ids = np.concatenate([bos, ids, eos])
                    labels = np.concatenate([np.full_like(bos, IGNORE), labels, eos])
            examples.append(Example(ids, labels, draft.splittable, row))
        return examples

    @cached_property
    def _planner(self) -> TurnPlanner:
        variables = self.tokenizer.named | self._format.chat_template_kwargs
        template = ChatTemplate(self.chat_template or "", variables, self._date)
        planner = TurnPlanner(template, self.tokenizer)
        if (ending := planner.endings.answer.strip()) and ending not in self.tokenizer.added:
            _notice(
                f"The chat template ends answers with {ending!r}, which is not a token of this "
                "tokenizer, so the stop token is trained after it. model.add_tokens can add it."
            )
        return planner

    @cached_property
    def _labeller(self) -> Labeller:
        return Labeller(self.tokenizer)

    @cached_property
    def _bos(self) -> list[int]:
        bos = self.tokenizer.bos_id
        return [bos] if self.tokenizer.adds_bos and bos is not None else []

    @property
    def _eos(self) -> int:
        return self.tokenizer.eos_id

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        return tuple(self.tokenizer.decode([token]) for token in self.stop_ids)

    def _without_bos(self, text: str) -> str:
        while self._bos and text.startswith(bos := self.tokenizer.named["bos_token"]):
            text = text.removeprefix(bos)
        return text

    def _without_stop(self, text: str, stop: str | None = None) -> str:
        stop = stop or self.tokenizer.named["eos_token"]
        while (trimmed := text.rstrip()).endswith(stop):
            text = trimmed.removesuffix(stop)
        return text

    def _remove_bos_and_stops(self, messages: list[Message]) -> None:
        """Take out the BOS and stop tokens that the template is about to write again."""
        if isinstance(messages[0]["content"], str):
            messages[0]["content"] = self._without_bos(messages[0]["content"])
        for message in messages:
            if message["role"] == "assistant" and message["content"].rstrip().endswith(self._stops):
                for stop in self._stops:
                    message["content"] = self._without_stop(message["content"], stop)

    def _with_space(self, text: str, start: int, stop: int) -> Span:
        """Where a word's token includes the space before it, train that space with the answer.

        Otherwise `Label: ` would end in other tokens before `1` than before `yes`, and no one
        prompt could be given to the trained model.
        """
        return start - (text[start - 1 : start] == " " and self._words_include_spaces), stop

    @cached_property
    def _words_include_spaces(self) -> bool:
        [(_, space)], [(_, word)] = (
            self.tokenizer.encode_spans(["a the"], [[span]]) for span in ((1, 2), (2, 3))
        )
        return bool((space & word).any())


def _is_empty_answer(message: Message) -> bool:
    if message["role"] != "assistant" or "tool_calls" in message:
        return False
    return not (message["content"].strip() or message.get("reasoning_content", "").strip())


def _chosen_template(format: DataFormat, tokenizer: Tokenizer | None) -> str | None:
    if format.chat is False or format.text is not None or tokenizer is None:
        return None
    name = format.chat_template
    template = load_chat_template(name) if name else tokenizer.chat_template
    if template is None and format.chat:
        raise JobError(
            "data.chat is on, but the tokenizer has no chat template. "
            "Name a file or an instruct model's Hub id in data.chat_template."
        )
    for switch in format.chat_template_kwargs:
        if switch in (template or ""):
            continue
        key, words = f"data.chat_template_kwargs.{switch}", re.findall(r"\w+", template or "")
        if near := difflib.get_close_matches(switch, words, n=1, cutoff=0.88):
            raise JobError(f"The chat template does not read {key}. Did you mean {near[0]}?")
        _notice(f"{key} has no effect: no chat template reads it.")
    return template


@cache
def _notice(message: str) -> None:
    """Log a warning only once, although a job builds several encoders."""
    log.warning(message)


_ROW_FAULTS = (RowError, TemplateLimitError, RecursionError)


def _at(where: str, error: Exception) -> JobError:
    reason = "the row is nested too deeply." if isinstance(error, RecursionError) else error
    return JobError(f"{where}: {reason}")


@contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except _ROW_FAULTS as error:
        raise _at(where, error) from error


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise RowError(f"the text holds {half!a}, half of a character. Remove it.") from error
