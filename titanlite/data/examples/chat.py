"""A model's chat template, run as Transformers runs it: in a sandbox, but with a fixed date."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser

from titanlite.data.examples.columns import RowError, failure_reason
from titanlite.data.examples.dialect import Dialect, find_dialect
from titanlite.data.examples.messages import Conversation, Message
from titanlite.data.examples.sandbox import Sandbox, Template
from titanlite.errors import JobError


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, Any], date: str) -> None:
        self.source = source
        sandbox = Sandbox(
            filters={"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        advice = "Name another in data.chat_template."
        self._template = Template(sandbox, source, "The chat template is not valid Jinja", advice)
        functions = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.fromisoformat(date).strftime(pattern),
        }
        self._variables = {**functions, "tools": None, "documents": None, **variables}
        self._converts = False
        self.dialect = find_dialect(lambda messages: self.render(Conversation(messages)))
        self._converts = self.dialect._replace(call_ids="optional") != Dialect()

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        """With `generation_prompt`, this is the prompt that inference gives the next answer."""
        messages, variables = conversation.messages, self._variables.copy()
        if self._converts:
            messages = [self.dialect.convert(message) for message in messages]
        if conversation.tools:
            variables["tools"] = conversation.tools
        if conversation.variables:
            variables |= conversation.variables
        variables["messages"], variables["add_generation_prompt"] = messages, generation_prompt
        try:
            return self._template.render(variables)
        except (TimeoutError, OverflowError, RecursionError, MemoryError) as error:
            raise TemplateLimitError(
                f"the chat template fails: {failure_reason(error)}. Shorten the conversation, or "
                "name another template in data.chat_template."
            ) from error
        except Exception as error:  # A template can raise whatever Python can.
            raise RowError(
                f"the chat template rejects this conversation: {failure_reason(error)}. Change "
                "the row, or name another template in data.chat_template."
            ) from error

    def probe(self, messages: list[Message], generation_prompt: bool = False) -> str:
        """Render made-up messages. The result is empty if the template rejects them."""
        try:
            return self.render(
                Conversation(self.dialect.with_call_ids(messages)), generation_prompt
            )
        except RowError:
            return ""


class TemplateLimitError(JobError):
    """Not a `RowError`, so that code which tries another way after a rejection lets it pass."""


class _GenerationTag(Extension):
    """`{% generation %}` is Transformers' mark for answers. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts the keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
