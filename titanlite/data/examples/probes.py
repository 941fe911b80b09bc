"""Small made-up messages, which are rendered to learn how a chat template behaves."""

import re
from typing import Any

from titanlite.data.examples.messages import REASONING_KEYS, Message


def marker(number: int) -> str:
    """Text to look for in a rendering. It has only digits, which no filter escapes or changes."""
    return f"709{number:07d}907"


QUESTION, ANSWER, REASONING, FUNCTION, ARGUMENT, RESULT = map(marker, range(6))
FIRST_FREE_MARKER = 6
MARKERS = re.compile(r"709\d{7}907")


def question() -> Message:
    return {"role": "user", "content": QUESTION}


def answer(content: str = ANSWER, reasoning: bool = False, calls: int = 0) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message |= dict.fromkeys(REASONING_KEYS, REASONING)
    if calls:
        message["tool_calls"] = [call() for _ in range(calls)]
    return message


def call(name: str = FUNCTION, argument: str = ARGUMENT) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": {"key": argument}}}


def result() -> Message:
    return {"role": "tool", "content": RESULT}


def tool(name: str) -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": "A value"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": name, "description": "A tool", "parameters": parameters}
    return {"type": "function", "function": function}
