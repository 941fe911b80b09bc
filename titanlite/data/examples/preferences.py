"""Read rows that judge answers: a chosen and a rejected one, or one that is marked good or bad."""

import itertools
import math
import os
import re
from typing import Any, NamedTuple

from titanlite.config.schema import DataFormat
from titanlite.data.examples import shapes
from titanlite.data.examples.columns import (
    RowError,
    as_text,
    column_names,
    is_blank,
    parsed,
    usual_names,
)
from titanlite.data.examples.messages import ROLES, Conversation, read_conversation, read_turns
from titanlite.data.examples.refusals import REJECTED_COLUMNS, VERDICT_COLUMNS, refuse_media
from titanlite.data.examples.shapes import Exchange, ShapeReader
from titanlite.data.examples.task import Task

_CHOSEN_COLUMNS = (
    *("chosen", "chosen_response", "chosen_messages", "preferred_output", "preferred_completion"),
    *("completion", "response", "output"),
)
_ANSWER_COLUMNS = ("completion", "response", "output", "answer")
_PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "problem", "input")
_VERDICTS = {"true": 1.0, "1": 1.0, "1.0": 1.0, "false": 0.0, "0": 0.0, "0.0": 0.0}
LONGEST_WORD = 40

Text = str | list[Any]
"""A prompt or an answer: plain text, or a list of messages."""


class _Formatted(str):
    """The start of two whole texts. They have a format of their own, so no template is applied."""


class Judged(NamedTuple):
    answers: list[Exchange | Conversation]
    """Each after the prompt: the chosen and then the rejected one, or KTO's only one."""
    value: float
    """KTO's 1 or 0, or the margin of a reward model's pair."""


def holds_a_pair(values: dict[str, Any]) -> bool:
    cells = usual_names(values)
    if "rejected" in cells and not is_blank(cells.get("chosen")):
        return True
    return any(not is_blank(cells.get(name)) for name in REJECTED_COLUMNS)


class _Cells:
    """A row's cells under their usual names. It notes which of them were read."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.all = values, usual_names(values)
        self.read = {*shapes.CHAT_COLUMNS, *shapes.SYSTEM_COLUMNS}

    def first(self, names: tuple[str, ...]) -> str | None:
        """The first of these columns that is filled, or else the first that exists."""
        present = [name for name in names if name in self.all]
        present.sort(key=lambda name: is_blank(self.all[name]))
        self.read.update(present[:1])
        return present[0] if present else None

    def text(self, name: str) -> Text:
        cell = self.all[name]
        if isinstance(cell, str) and re.match(r"""\s*\{\s*['"](role|from)['"]\s*:""", cell):
            cell = parsed(cell, f"`{name}`, which looks like a message,")
        if isinstance(cell, dict) and cell.keys() & {"role", "from"}:
            return [cell]
        if is_blank(cell):
            return ""
        return shapes.as_messages(cell, name, ROLES) or shapes.prose(self.all, name)


class PreferenceReader(ShapeReader):
    def __init__(self, format: DataFormat, vocab_size: int, task: Task) -> None:
        super().__init__(format, vocab_size)
        self._task = task

    def read(
        self, values: dict[str, Any], unread: set[str], answered: bool = True
    ) -> Exchange | Conversation:
        """The row's prompt with its first answer. The other answer and the label may be missing."""
        cells = _Cells(values)
        prompt, answers = self._texts(cells, answered, both=False)
        return self._shape(cells, prompt, answers[0], unread)

    def judged(self, values: dict[str, Any], unread: set[str]) -> Judged:
        """Adds the columns that it does not read to `unread`."""
        cells = _Cells(values)
        prompt, answers = self._texts(cells, answered=True, both=self._task.kind == "pairs")
        value = self._verdict(cells) if self._task.kind == "verdicts" else self._margin(cells)
        unread.update(
            str(name)
            for name, usual in zip(values, cells.all, strict=False)
            if usual not in cells.read and values[name] is not None and not self._mentions(name)
        )
        return Judged([self._shape(cells, prompt, answer, unread) for answer in answers], value)

    def _texts(self, cells: _Cells, answered: bool, both: bool) -> tuple[Text, list[Text]]:
        """The prompt and the answers. With `both`, the rejected answer is required."""
        if not self._templates.keys() & {"prompt", "chosen"}:
            refuse_media(cells.all)
        prompt = self._prompt(cells)
        pairs = self._task.kind == "pairs"
        keys = ("chosen", "rejected") if pairs else ("response",)
        if keys[0] in self._templates and (both or answered):
            answers: list[Text] = [self._templates[key].render(cells.values) for key in keys]
            return self._separated(cells, prompt, answers)
        first = cells.first(_CHOSEN_COLUMNS if pairs else _ANSWER_COLUMNS)
        if first:
            answers = [cells.text(first)]
        elif isinstance(prompt, list) and _role(prompt[-1]) == "assistant":
            prompt, answers = prompt[:-1], [prompt[-1:]]  # The conversation ends with its answer.
        elif prompt is not None and not answered:
            answers = [""]
        else:
            raise self._missing(cells, keys[0])
        if second := cells.first(REJECTED_COLUMNS) if pairs else None:
            answers.append(cells.text(second))
        elif both:
            raise self._missing(cells, "rejected")
        return self._separated(cells, prompt, answers)

    def _prompt(self, cells: _Cells) -> Text | None:
        if "prompt" in self._templates:
            return self._templates["prompt"].render(cells.values)
        if isinstance(request := cells.all.get("input"), dict) and "messages" in request:
            cells.read.add("input")  # OpenAI's form.
            cells.all["input"] = None
            cells.all |= {"messages": request["messages"], "tools": request.get("tools")}
        name = cells.first((*shapes.MESSAGE_COLUMNS, *_PROMPT_COLUMNS))
        if name in shapes.MESSAGE_COLUMNS:
            return read_turns(cells.all[name])
        if name == "instruction":
            cells.read |= {"input", "context"}
            return shapes.instruction_of(cells.all)
        others = [n for n in ("input", "context") if n != name and not is_blank(cells.all.get(n))]
        if name not in (None, "prompt") and others:
            raise RowError(
                f"both `{name}` and `{others[0]}` may belong to the prompt. Say how in "
                "data.prompt, and name the answers' columns in the other templates of [data]."
            )
        return cells.text(name) if name else None

    def _separated(
        self, cells: _Cells, prompt: Text | None, answers: list[Text]
    ) -> tuple[Text, list[Text]]:
        """Where the answers hold the prompt, as TRL allows, move it out of them."""
        if whole := [a for a in answers if isinstance(a, list) and _role(a[0]) != "assistant"]:
            shared = self._shared_messages(whole)
            rest: list[Text] = [a[shared:] if a in whole else a for a in answers]
            return _not_repeated(prompt, whole[0]) + whole[0][:shared], rest
        if prompt is not None:
            return _without_answer(prompt, answers[0]), answers
        texts = [answer for answer in answers if isinstance(answer, str)]
        if len(texts) < len(answers):
            raise self._missing(cells, "prompt")
        if self._task.objective == "reward":  # It scores each text as a whole.
            return _Formatted(""), answers
        start = _common_start(texts) if len(texts) > 1 else 0
        if not start and all(map(str.strip, texts)):
            raise self._missing(cells, "prompt")
        return _Formatted(texts[0][:start]), [text[start:] for text in texts]

    def _shared_messages(self, conversations: list[list[Any]]) -> int:
        """How many messages the conversations start with in common, not counting their last."""
        shared, first = 0, conversations[0]
        while all(shared < len(c) - 1 and c[shared] == first[shared] for c in conversations):
            shared += 1
        prompts_differ = any(_role(c[shared]) != "assistant" for c in conversations)
        if prompts_differ and len(conversations) > 1 and self._task.objective != "reward":
            raise RowError(
                f"the two conversations differ at message {shared + 1}, which is not an answer. "
                "Both must answer the same prompt. Correct the row, or remove it."
            )
        return shared

    def _shape(
        self, cells: _Cells, prompt: Text, answer: Text, unread: set[str]
    ) -> Exchange | Conversation:
        if isinstance(prompt, _Formatted):
            return Exchange("", prompt, str(answer), formatted=True)
        system = shapes.own_system(cells.all)
        if "system" in self._templates or "prompt" in self._templates:
            system = self._job_system(cells.values)
        chat = {} if "prompt" in self._templates else cells.all
        if isinstance(prompt, str) and isinstance(answer, str) and not shapes.has_chat_cells(chat):
            return Exchange(system, prompt, answer, "\n\n" * ("instruction" in cells.read))
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        asked = [*shapes.history(chat), *asked]
        answer = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        return shapes.conversation_of([*asked, *answer], len(asked), chat, system, unread)

    def _verdict(self, cells: _Cells) -> float:
        if "label" in self._templates:
            text = self._templates["label"].render(cells.values)
        elif name := cells.first(VERDICT_COLUMNS):
            text = as_text(cells.all[name])
        else:
            raise self._missing(cells, "label")
        if (verdict := _VERDICTS.get(text.strip().lower())) is None:
            raise RowError(
                f"the label is {text!r:.40}, but KTO needs true or false. data.label can derive "
                'that from a column, as in label = "{{ rating | int >= 4 }}".'
            )
        return verdict

    def _margin(self, cells: _Cells) -> float:
        if self._task.objective != "reward" or not cells.first(("margin",)):
            return 0.0
        try:
            if math.isfinite(margin := float(as_text(cells.all["margin"]) or 0)):
                return margin
        except ValueError:
            pass
        raise RowError(f"`margin` must be a number, not {cells.all['margin']!r:.40}.")

    def _missing(self, cells: _Cells, key: str) -> RowError:
        pairs = self._task.kind == "pairs"
        columns = "`chosen` and `rejected`" if pairs else "`completion` and `label`"
        keys = "data.chosen and data.rejected" if pairs else "data.response and data.label"
        return RowError(
            f"the row has no {key.replace('response', 'completion')}; its columns are "
            f"{column_names(cells.values)}. The objective {self._task.objective} reads `prompt`, "
            f"{columns}. Name other columns in the templates data.prompt, {keys}."
        )


def _role(turn: Any) -> str:
    return read_conversation([turn]).messages[0]["role"]


def _not_repeated(prompt: Text | None, conversation: list[Any]) -> list[Any]:
    """The first messages of a prompt, such as its system message, that `conversation` lacks."""
    if not isinstance(prompt, list):
        return []
    before = list(itertools.takewhile(lambda turn: turn not in conversation, prompt))
    # The same message may be spelled in two ways.
    return before[:-1] if before and _role(before[-1]) == _role(conversation[0]) else before


def _without_answer(prompt: Text, answer: Text) -> Text:
    """Some sets repeat the chosen answer at the end of the conversation that is their prompt."""
    if isinstance(prompt, str) or not prompt or _role(prompt[-1]) != "assistant":
        return prompt
    if answer in ("", prompt[-1:], read_conversation(prompt[-1:]).messages[0]["content"]):
        return prompt[:-1]
    raise RowError(
        "the prompt ends with a message of the assistant, and the answer would follow as a second "
        "one. Move that message into the answers, or remove it."
    )


def _common_start(texts: list[str]) -> int:
    """The length of the start that the texts share, up to the white space before its last word.

    `A: Sure` and `A: Sorry` share `A:`. Text without spaces is split where it first differs.
    """
    common = os.path.commonprefix(texts)  # noqa: RUF071 (it compares characters)
    last_word = re.compile(r"\s+\S*\Z").search(common, max(0, len(common) - LONGEST_WORD))
    return last_word.start() if last_word else len(common)
