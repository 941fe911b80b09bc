r"""A shortcut for plain conversations, which renders each of them only once.

Most templates put the same text around the messages of all conversations that have the same
roles. So the turns are planned once, with markers for the messages, which gives a frame such as

    "<user>" MARKER "<end><assistant>" [ MARKER "<end>" ] "\n"

A conversation is trained inside the frame's brackets if its rendering is exactly that frame around
its messages, and no message holds a text that the template looks for, such as `/no_think`.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from titanlite.data.examples import probes
from titanlite.data.examples.columns import RowError
from titanlite.data.examples.messages import Conversation
from titanlite.data.tokenizers.tokenizer import Span

MAX_MESSAGES = 64
_SEARCHED_TEXT = re.compile(
    r"""['"]([^'"\n]+)['"]\s+(?:not\s+)?in\b|(?:with|find|count)\(\s*['"]([^'"\n]+)['"]"""
)


class _Frame(NamedTuple):
    pieces: list[str]
    """The text before each message, and after the last."""
    answers: list[tuple[int, int, int]]
    """Each trained message's index, and how many characters are trained before and after it."""


class Frames:
    def __init__(
        self,
        template_source: str,
        closing_tag: str,
        plan: Callable[[Conversation], Sequence[tuple[str, list[Span]]]],
    ) -> None:
        found = (first or second for first, second in _SEARCHED_TEXT.findall(template_source))
        # A bare word is a key, as in `'tool_calls' in message`.
        self._searched = {closing_tag, "</think>", *(t for t in found if not t.isidentifier())}
        self._plan = plan
        self._frame = lru_cache(maxsize=256)(self._find_frame)

    def spans(self, conversation: Conversation, rendered: str) -> list[Span] | None:
        """The trained spans of `rendered`, or None if the shortcut does not apply."""
        messages = conversation.messages
        if conversation.tools or conversation.variables or conversation.parts:
            return None
        roles = tuple([one["role"] for one in messages if len(one) == 2 and one["role"] != "tool"])
        if len(roles) != len(messages) or len(roles) > MAX_MESSAGES:
            return None
        if (frame := self._frame(roles, tuple(conversation.trained))) is None:
            return None
        starts, position = [], 0
        for piece, message in zip(frame.pieces, messages, strict=False):
            content = message["content"]
            if not rendered.startswith(piece + content, position):
                return None
            for text in self._searched:
                if text in content:
                    return None
            starts.append(position + len(piece))
            position += len(piece) + len(content)
        if rendered[position:] != frame.pieces[-1]:
            return None
        return [
            (starts[index] - before, starts[index] + len(messages[index]["content"]) + after)
            for index, before, after in frame.answers
        ]

    def _find_frame(self, roles: tuple[str, ...], trained: tuple[int, ...]) -> _Frame | None:
        markers = [probes.marker(probes.FIRST_FREE_MARKER + n) for n in range(len(roles))]
        messages = [{"role": r, "content": text} for r, text in zip(roles, markers, strict=True)]
        try:
            (text, spans), *others = self._plan(Conversation(messages, trained=list(trained)))
        except RowError:
            return None
        if others or len(spans) != len(trained) or probes.MARKERS.findall(text) != markers:
            return None
        answers = []
        for index, (start, stop) in zip(trained, spans, strict=True):
            place = text.index(markers[index])
            answers.append((index, place - start, stop - place - len(markers[index])))
        return _Frame(probes.MARKERS.split(text), answers)
