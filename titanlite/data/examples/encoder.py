"""Rows to examples: token ids, and which of them are trained."""

import datetime
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from titanlite.cache import digest
from titanlite.config.schema import DataFormat
from titanlite.data.batch import IGNORE
from titanlite.data.examples.answers import AnswerFinder
from titanlite.data.examples.chat import ChatTemplate
from titanlite.data.examples.columns import RowError
from titanlite.data.examples.marks import check_calls, locate
from titanlite.data.examples.messages import Conversation, Message
from titanlite.data.examples.shapes import Document, Exchange, Ids, Shape, ShapeReader
from titanlite.data.examples.tally import RowTally
from titanlite.data.reading.rows import Row
from titanlite.errors import JobError
from titanlite.tokenizers.load import load_chat_template
from titanlite.tokenizers.tokenizer import Span, Tokenizer

log = logging.getLogger(__name__)


class Example(NamedTuple):
    input_ids: np.ndarray
    """int32."""
    labels: np.ndarray
    """int32 and not shifted: the id where a token is trained, else `IGNORE`."""
    splittable: bool
    """A document, which may continue in the next row."""
    dropped_text: bool = False
    """The chat template left some of the conversation out."""
    row: int = 0
    """Which of the rows given to `Encoder.encode` it was made from."""


class _Draft(NamedTuple):
    """An example before it is tokenized."""

    text: str
    spans: list[Span] | None
    """The trained characters; `None` for all."""
    framed: bool
    """Whether the BOS and the stop token go around it. A chat template writes its own."""
    splittable: bool = False
    dropped_text: bool = False


class Encoder:
    def __init__(self, format: DataFormat, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._format, self._tokenizer, self._vocab_size = format, tokenizer, vocab_size
        self._shapes = ShapeReader(format, vocab_size)
        self._date = format.date or datetime.date.today().isoformat()
        self.chat_template = _chosen_template(format, tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self._format, self._tokenizer, self._vocab_size)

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
        endings = self._answers.endings if self.chat_template else []
        ids = [self.tokenizer.added.get(ending) for ending in endings]
        return [
            token for token in dict.fromkeys([*ids, self.tokenizer.eos_id]) if token is not None
        ]

    def encode(self, rows: Sequence[Row], tally: RowTally | None = None) -> list[Example]:
        """The examples of the rows, in order and however long. The rows are counted in `tally`."""
        if tally:
            tally.add(RowTally(len(rows)))
        drafts, everything = [], self._format.train_on == "all"
        try:
            for row in rows:
                drafts.append(self._draft(self._shapes.read(row.values), everything))
        except RowError as error:
            raise JobError(f"{row.where}: {error}") from error
        try:
            return [one._replace(row=n) for n, one in enumerate(self._tokenize(drafts))]
        except TypeError:  # What the tokenizer says to text that is not Unicode.
            for row, draft in zip(rows, drafts, strict=True):
                with _naming(row.where):
                    _check_unicode(draft)
            raise

    def encode_prompt(
        self, prompt: str | None = None, row: dict | None = None, like: Row | None = None
    ) -> list[int]:
        """The tokens that training puts before the answer to a user's turn, or to a row.

        `like` is a training row. If that is a document, the prompt starts one.
        """
        with _naming("--prompt" if row is None else "--row"):
            if row is None:
                shape = self._shapes.turn(prompt or "", like.values if like else None)
            else:
                shape = self._shapes.question(row)
            if isinstance(shape, Ids):
                untrained = np.flatnonzero(shape.labels == IGNORE)
                return shape.input_ids[: untrained[-1] + 1 if len(untrained) else None].tolist()
            draft = self._draft(shape, everything=False)
            _check_unicode(draft)
        assert isinstance(draft, _Draft)
        start = draft.spans[-1][0] if draft.spans else len(draft.text)
        # The stand-in answer stays after white space, whose tokens depend on what follows it.
        text = draft.text if draft.text[start - 1 : start].isspace() else draft.text[:start]
        [(ids, answer)] = self.tokenizer.encode_spans([text], [[(start, len(text))]])
        return (self._bos if draft.framed else []) + ids[~answer].tolist() or self.stop_ids[-1:]

    def _draft(self, shape: Shape, everything: bool) -> _Draft | Example:
        if isinstance(shape, Document):
            return _Draft(self._without_stop(self._without_bos(shape.text)), None, True, True)
        if isinstance(shape, Ids):
            labels = shape.input_ids if everything else shape.labels
            return Example(shape.input_ids, labels, splittable=IGNORE not in shape.labels[1:])
        if isinstance(shape, Exchange) and not self.chat_template:
            prompt = self._without_bos(shape.plain_prompt)
            text = prompt + self._without_stop(shape.response)
            spans = None if everything else [self._with_space(text, len(prompt), len(text))]
            return _Draft(text, spans, framed=True)
        return self._chat(shape.conversation if isinstance(shape, Exchange) else shape, everything)

    def _chat(self, conversation: Conversation, everything: bool) -> _Draft:
        if not self.chat_template:
            why = "data.chat is off" if self.tokenizer.chat_template else "the tokenizer has none"
            raise RowError(
                f"a conversation needs a chat template, but {why}. "
                "Name a file or an instruct model's Hub id in data.chat_template."
            )
        conversation = self._without_frames(conversation)
        check_calls(self._template, conversation)
        located = locate(self._template, conversation)
        text = located.text
        tools = (tool.get("function", tool) for tool in conversation.tools or ())
        dropped = bool(located.dropped) or any(str(t.get("name", "")) not in text for t in tools)
        if everything:
            return _Draft(text, None, framed=False, dropped_text=dropped)
        if not (spans := self._answers.spans(conversation, located)):
            raise RowError("the conversation has no answer to train on. Remove the row.")
        spans = [self._with_space(text, *span) for span in spans]
        return _Draft(text, spans, framed=False, dropped_text=dropped)

    def _tokenize(self, drafts: list[_Draft | Example]) -> list[Example]:
        texts = [draft for draft in drafts if isinstance(draft, _Draft)]
        if not texts:
            return [draft for draft in drafts if isinstance(draft, Example)]
        whole = iter(self.tokenizer.encode_batch([t.text for t in texts if t.spans is None]))
        partly = iter(
            self.tokenizer.encode_spans(
                [t.text for t in texts if t.spans is not None],
                [t.spans for t in texts if t.spans is not None],
            )
        )
        bos, stop = np.array(self._bos, np.int32), np.array([self.tokenizer.eos_id], np.int32)
        examples = []
        for draft in drafts:
            if isinstance(draft, Example):
                examples.append(draft)
                continue
            ids, trained = (next(whole), None) if draft.spans is None else next(partly)
            if draft.framed:
                ids = np.concatenate([bos, ids, stop])
                if trained is not None:
                    trained = np.concatenate([np.zeros(len(bos), bool), trained, [True]])
            labels = ids if trained is None else np.where(trained, ids, np.int32(IGNORE))
            examples.append(Example(ids, labels, draft.splittable, draft.dropped_text))
        return examples

    @cached_property
    def _template(self) -> ChatTemplate:
        variables = self.tokenizer.named | self._format.chat_template_kwargs
        return ChatTemplate(self.chat_template or "", variables, self._date)

    @cached_property
    def _answers(self) -> AnswerFinder:
        return AnswerFinder(self._template, self.tokenizer)

    @cached_property
    def _bos(self) -> list[int]:
        bos = self.tokenizer.bos_id
        return [bos] if self.tokenizer.adds_bos and bos is not None else []

    def _without_bos(self, text: str) -> str:
        while self._bos and text.startswith(bos := self.tokenizer.named["bos_token"]):
            text = text.removeprefix(bos)
        return text

    def _without_stop(self, text: str, stop: str | None = None) -> str:
        stop = stop or self.tokenizer.named["eos_token"]
        while (trimmed := text.rstrip()).endswith(stop):
            text = trimmed.removesuffix(stop)
        return text

    def _without_frames(self, conversation: Conversation) -> Conversation:
        """Take out the BOS and stop tokens that the template is about to write again."""
        messages: list[Message] = []
        for message in conversation.messages:
            if isinstance(content := message["content"], str):
                content = content if messages else self._without_bos(content)
                for stop in self._stops if message["role"] == "assistant" else ():
                    content = self._without_stop(content, stop)
            messages.append(message | {"content": content})
        return Conversation(messages, conversation.tools)

    @cached_property
    def _stops(self) -> list[str]:
        if (ending := self._answers.endings[0]) not in self.tokenizer.added:
            _notice(
                f"The chat template ends answers with {ending!r}, which is not a token of this "
                "tokenizer, so generation will not stop there. Is it another model's template?"
            )
        return [self.tokenizer.decode([token]) for token in self.stop_ids]

    def _with_space(self, text: str, start: int, stop: int) -> Span:
        """Where words carry the space before them, an answer does too, even if it is a number.

        Otherwise `Label: ` would end in other tokens before `1` than before `yes`, and no one
        prompt could be given to the trained model.
        """
        return start - (text[start - 1 : start] == " " and self._words_carry_spaces), stop

    @cached_property
    def _words_carry_spaces(self) -> bool:
        [(_, space)], [(_, word)] = (
            self.tokenizer.encode_spans(["a the"], [[span]]) for span in ((1, 2), (2, 3))
        )
        return bool((space & word).any())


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
        if switch not in (template or ""):
            _notice(f"data.chat_template_kwargs.{switch} has no effect: no chat template reads it.")
    return template


@cache
def _notice(message: str) -> None:
    """Once, although a job builds several encoders."""
    log.warning(message)


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise JobError(f"{where}: {error}") from error


def _check_unicode(draft: _Draft | Example) -> None:
    try:
        if isinstance(draft, _Draft):
            draft.text.encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise RowError(f"the text holds {half!a}, half of a character. Remove it.") from error
