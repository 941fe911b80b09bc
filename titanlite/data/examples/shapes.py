"""Decide what a row holds: by the job's templates if it has any, else by its column names."""

import logging
import re
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from titanlite.config.schema import DataFormat
from titanlite.data.examples import refusals
from titanlite.data.examples.columns import (
    ColumnTemplate,
    RowError,
    as_text,
    is_blank,
    parsed,
    usual_names,
)
from titanlite.data.examples.messages import (
    BODY_KEYS,
    ROLES,
    Conversation,
    Part,
    read_conversation,
    read_tools,
    read_turns,
)
from titanlite.data.examples.token_rows import TOKEN_COLUMNS, TokenRow, read_token_row

log = logging.getLogger(__name__)

STAND_IN = "The"
"""Takes the place of the answer when only the tokens of a prompt are wanted."""

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMNS = ("system", "system_prompt")
_TOOL_COLUMNS = ("tools", "functions")
CHAT_COLUMNS = {*_TOOL_COLUMNS, "chat_template_kwargs", "history"}
# The other names that ms-swift and axolotl accept for a prompt and for its answer.
_PROMPT_COLUMNS = {"query", "prompt", "input", "instruction", "question", "problem"}
_ANSWER_COLUMNS = {"response", "answer", "output", "target", "targets", "answers", "answer_key"}
_ANSWER_COLUMNS |= {"solution", "completion", "content", "generation"}
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{.*?['"](?:role|from)['"]\s*:\s*['"](\w+)""", re.DOTALL)


class Document(NamedTuple):
    text: str


class Segments(NamedTuple):
    """axolotl's template-free rows: texts that are tokenized one by one, with nothing added."""

    parts: list[Part]


class Exchange(NamedTuple):
    """A prompt and its answer, which can be trained with or without a chat template."""

    system: str
    prompt: str
    response: str
    gap: str = ""
    """What follows the system message and the prompt when there is no chat template."""
    formatted: bool = False
    """Whether the text has a format of its own, so that no chat template is applied."""

    @property
    def plain_prompt(self) -> str:
        return (self.system + self.gap if self.system else "") + self.prompt + self.gap

    @property
    def conversation(self) -> Conversation:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": self.prompt})
        messages.append({"role": "assistant", "content": self.response})
        return Conversation(messages, None, None, [len(messages) - 1], {})


Shape = Document | Segments | Exchange | Conversation | TokenRow
_Match = tuple[str, tuple[str, ...]]
"""The kind of a row's shape, and the columns that it reads."""


class _Layout(NamedTuple):
    """How to read all rows that have the same columns."""

    kind: str
    columns: tuple[str, ...]
    """The columns that hold the messages, or the parts of the prompt and then the answer."""
    renamed: dict[str, str]
    """Column names that differ from their usual spelling, such as `Prompt`, with that spelling."""
    unread: list[str]
    may_be_refused: bool
    has_chat_columns: bool


class ShapeReader:
    def __init__(self, format: DataFormat, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._templates = {
            key: ColumnTemplate(key, source)
            for key in ("text", "system", "prompt", "response", "chosen", "rejected", "label")
            if (source := getattr(format, key)) is not None
        }
        self._layout = lru_cache(maxsize=256)(self._find_layout)

    def read(self, values: dict[str, Any], unread: set[str], answered: bool = True) -> Shape:
        """Adds the columns that it does not read to `unread`. Without `answered`, the row need
        not hold its answer."""
        nulls = tuple([name for name in values if values[name] is None])
        layout, templates = self._layout(tuple(values), nulls, answered), self._templates
        unread.update(layout.unread)
        if "text" in templates:
            return Document(templates["text"].render(values))
        if "prompt" in templates:
            response = templates["response"].render(values) if answered else ""
            return Exchange(self._job_system(values), templates["prompt"].render(values), response)

        cells = values
        if layout.renamed:
            cells = {layout.renamed.get(name, name): value for name, value in values.items()}
        if layout.may_be_refused and answered and layout.kind not in ("tokens", "document"):
            refusals.refuse_preferences(cells)
            refusals.refuse_verdicts(cells)
            refusals.refuse_media(cells)
        if layout.kind == "unknown":
            raise refusals.unknown_shape(values)
        if layout.kind in ("tokens", "segments", "document"):
            if templates:
                raise RowError("data.system is set, but the row is no conversation. Remove it.")
            if layout.kind == "tokens":
                return read_token_row(cells, self._vocab_size)
            is_document = layout.kind == "document"
            return Document(prose(cells, "text")) if is_document else _segments(cells["segments"])
        system = self._job_system(values) if templates else own_system(cells)
        return _dialogue(layout, cells, system, unread)

    def question(self, values: dict[str, Any]) -> Shape:
        """A row that need not hold its answer, with a stand-in where the answer would be."""
        shape = self.read(values, set(), answered=False)
        if isinstance(shape, Conversation):
            asked = shape.messages[: -1 if shape.messages[-1]["role"] == "assistant" else None]
            messages = [*asked, {"role": "assistant", "content": STAND_IN}]
            return replace(shape, messages=messages, trained=[len(asked)], parts={})
        return shape._replace(response=STAND_IN) if isinstance(shape, Exchange) else shape

    def turn(self, prompt: str, like: dict[str, Any] | None) -> Shape:
        """A user's message, with the system message, tools and variables of the row `like`."""
        shape = self.read(like, set()) if like else None
        if "text" in self._templates or isinstance(shape, Document | Segments):
            return Document(prompt)
        if isinstance(shape, Exchange):
            return shape._replace(prompt=prompt, response=STAND_IN)
        if isinstance(shape, Conversation):
            asked = Exchange(system_message(shape), prompt, STAND_IN).conversation
            return replace(asked, tools=shape.tools, variables=shape.variables)
        try:
            system = self._job_system({})
        except RowError:
            log.warning("data.system needs a row's columns and is left out; --row can give them.")
            system = ""
        return Exchange(system, prompt, STAND_IN)

    def _job_system(self, values: dict[str, Any]) -> str:
        return self._templates["system"].render(values) if "system" in self._templates else ""

    def _mentions(self, column: str) -> bool:
        return any(template.mentions(str(column)) for template in self._templates.values())

    def _find_layout(
        self, names: tuple[str, ...], nulls: tuple[str, ...], answered: bool
    ) -> _Layout:
        usual = dict(zip(names, usual_names(dict.fromkeys(names)), strict=True))
        renamed = {name: new for name, new in usual.items() if new != name}
        kind, columns = "templates", tuple[str, ...]()
        if not self._templates.keys() & {"text", "prompt"}:
            kind, columns = _find_shape(usual, set(nulls), answered)
        read = set(columns)
        if kind in ("messages", "exchange", "instruction"):
            read |= CHAT_COLUMNS - ({"history"} if kind == "messages" else set())
            read.update(() if self._templates else SYSTEM_COLUMNS)
        unread = [
            str(name)
            for name in set(names) - set(nulls)
            if usual[name] not in read and not self._mentions(name)
        ]
        refused = not refusals.REFUSED_COLUMNS.isdisjoint(usual.values())
        has_chat_columns = not CHAT_COLUMNS.isdisjoint(usual.values())
        return _Layout(kind, columns, renamed, unread, refused, has_chat_columns)


def system_message(shape: Shape) -> str:
    if isinstance(shape, Conversation) and shape.messages[0]["role"] == "system":
        return shape.messages[0]["content"]
    return shape.system if isinstance(shape, Exchange) else ""


def _find_shape(usual: dict[str, str], nulls: set[str], answered: bool) -> _Match:
    """`usual` gives the usual spelling of each column's name."""
    everything = set(usual.values())
    filled = {usual[name] for name in usual if name not in nulls}
    # A table of mixed shapes has nulls in the other shapes' columns, so try without nulls first.
    # But a null beside a filled prompt is that prompt's missing answer.
    answers = {"completion"} if "prompt" in filled else set()
    answers |= {"output", "response"} if "instruction" in filled else set()
    present = filled | (answers & everything if answered else answers)
    attempts = [present, everything] if answered else [present, everything, present | {"response"}]
    if "text" in usual:  # It goes before a shape whose names are spelled differently.
        attempts.insert(0, present - {usual[name] for name in usual if usual[name] != name})
    matches = (_match_columns(names, filled) for names in attempts)
    return next(filter(None, matches), ("unknown", ()))


def _match_columns(names: set[str], filled: Collection[str]) -> _Match | None:
    """The most specific shape comes first: many sets hold a ready-made `text` beside its parts."""
    if "input_ids" in filled and "input_ids" in names:
        return "tokens", TOKEN_COLUMNS
    for name in ("messages", "conversations"):
        if name in names and name in filled:
            return "messages", (name,)
    if names >= {"prompt", "completion"}:
        return "exchange", ("prompt", "completion")
    if "instruction" in names and names & {"output", "response"}:
        return "instruction", ("instruction", "input", "context", "output", "response")
    if "text" in names:
        return "document", ("text",)
    for name in MESSAGE_COLUMNS:
        if name in names:
            return "messages", (name,)
    if "segments" in names:
        return "segments", ("segments",)
    prompts, answers = names & _PROMPT_COLUMNS, names & _ANSWER_COLUMNS
    if len(prompts) == len(answers) == 1:
        pair = (prompts.pop(), answers.pop())
        # Beside `question` and `answer`, a column such as `context` or `choices` may be a part of
        # the prompt. Only the user knows, and says so in data.prompt.
        others = set(filled) - {*pair, *SYSTEM_COLUMNS, *CHAT_COLUMNS, "id"}
        if not others or pair == ("query", "response"):
            return "exchange", pair
    return None


def _dialogue(layout: _Layout, cells: dict[str, Any], system: str, unread: set[str]) -> Shape:
    """An exchange where the row is no more than that, and else a conversation."""
    has_chat_columns = layout.has_chat_columns and has_chat_cells(cells)
    if layout.kind == "messages":
        turns, context = read_turns(cells[layout.columns[0]]), 0
    else:
        prompt, answer = _prompt_and_answer(layout, cells)
        if isinstance(prompt, str) and isinstance(answer, str) and not has_chat_columns:
            return Exchange(system, prompt, answer, "\n\n" if layout.kind == "instruction" else "")
        if isinstance(prompt, str):
            turns, context = [*history(cells), {"role": "user", "content": prompt}], 0
        else:
            turns = [*history(cells), *prompt]
            context = len(turns)
        turns += [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
    return conversation_of(turns, context, cells if has_chat_columns else {}, system, unread)


def has_chat_cells(cells: dict[str, Any]) -> bool:
    return not all(is_blank(cells.get(name)) for name in CHAT_COLUMNS)


def own_system(cells: dict[str, Any]) -> str:
    return as_text(cells.get("system") or cells.get("system_prompt"))


def instruction_of(cells: dict[str, Any]) -> str:
    parts = [prose(cells, "instruction"), *map(as_text, map(cells.get, ("input", "context")))]
    return "\n\n".join(filter(None, parts))


def conversation_of(
    turns: list[Any], context: int, cells: dict[str, Any], system: str, unread: set[str]
) -> Conversation:
    """The turns, with the system message and the tools and template variables in `cells`.

    The first `context` turns are not trained.
    """
    if system:
        first = read_conversation(turns[:1]).messages[0]
        if first["role"] != "system":
            turns, context = [{"role": "system", "content": system}, *turns], context + 1
        elif first["content"] != system:
            unread.add("system")
    conversation = read_conversation(turns, context)
    if cells:
        conversation.tools = read_tools(cells.get("tools")) or read_tools(cells.get("functions"))
        conversation.variables = _variables(cells.get("chat_template_kwargs"))
    return conversation


def _prompt_and_answer(layout: _Layout, cells: dict[str, Any]) -> tuple[str | list, str | list]:
    """Each is a text or a list of messages."""
    if layout.kind == "instruction":
        return instruction_of(cells), as_text(cells.get("output")) or as_text(cells.get("response"))
    prompt_column, answer_column = layout.columns
    prompt = as_messages(cells.get(prompt_column), prompt_column, ROLES)
    # Text that lists a whole dialogue is a fair answer to "Write a dialogue as JSON".
    answer = as_messages(
        cells.get(answer_column), answer_column, ROLES if prompt else ["assistant"]
    )
    if answer is None and answer_column in ("answers", "targets"):  # A list means "any of these".
        return prompt or prose(cells, prompt_column), prose(cells, answer_column)
    return prompt or prose(cells, prompt_column), answer or as_text(cells.get(answer_column))


def as_messages(cell: Any, column: str, first_speakers: Collection[str]) -> list | None:
    """The list of messages that a cell holds, or spells out as text; None if it is other data."""
    if isinstance(cell, str):
        match = _MESSAGE_LIST.match(cell)
        if not match or match[1] not in first_speakers or not cell.rstrip().endswith("]"):
            return None
        turns = read_turns(parsed(cell, f"`{column}`, which looks like a list of messages,"))
        return turns if isinstance(turns[0], dict) and turns[0].keys() & BODY_KEYS else None
    first = cell[0] if isinstance(cell, list) and cell else None
    return cell if isinstance(first, dict) and ("role" in first or "from" in first) else None


def history(cells: dict[str, Any]) -> list[Any]:
    """LLaMA-Factory's and ms-swift's earlier exchanges, whose answers are trained too."""
    earlier = cells.get("history") or []
    if isinstance(earlier, str) and earlier.lstrip().startswith("["):
        earlier = parsed(earlier, "`history`")
    if messages := as_messages(earlier, "history", ROLES):
        return messages
    if not isinstance(earlier, list) or any(type(p) is not list or len(p) != 2 for p in earlier):
        raise RowError(
            f"`history` must be a list of [prompt, answer] pairs, not {earlier!r:.80}. If it means "
            "something else, say what to train on in data.prompt and data.response."
        )
    return [
        {"role": role, "content": text}
        for pair in earlier
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _variables(cell: Any) -> dict[str, Any] | None:
    variables = parsed(cell, "`chat_template_kwargs`") or {}
    if not isinstance(variables, dict):
        raise RowError(f"`chat_template_kwargs` must be a JSON object: {variables!r:.80}")
    return {name: value for name, value in variables.items() if value is not None} or None


def _segments(cell: Any) -> Segments:
    segments = parsed(cell, "`segments`")
    try:
        if segments and all(segment["label"] in (True, False) for segment in segments):
            return Segments([Part(as_text(one["text"]), bool(one["label"])) for one in segments])
    except (KeyError, TypeError):
        pass
    raise RowError("`segments` must be a list of objects with `text` and a boolean `label`.")


def prose(cells: dict[str, Any], column: str) -> str:
    """A cell that must be text, where an answer or an input may also be a JSON value."""
    if isinstance(cell := cells.get(column), list | dict):
        raise RowError(
            f"`{column}` holds {as_text(cell):.60}, not text. Save each example as an object of "
            "its own, or say in a template such as data.text how to write it."
        )
    return as_text(cell)
