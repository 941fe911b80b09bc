"""Templates differ in how they want messages spelled. Find out by trying, and convert to that."""

import hashlib
import itertools
import json
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from titanlite.data.examples import probes
from titanlite.data.examples.columns import RowError
from titanlite.data.examples.messages import REASONING_KEYS, Message

ID_LENGTH = 9  # The only length that Mistral's templates accept.


class Dialect(NamedTuple):
    content_as_parts: bool = False
    """Templates of vision models read `[{"type": "text", "text": ...}]` and no plain string."""
    call_ids: Literal["optional", "required", "nine characters"] = "optional"
    arguments_as_text: bool = False
    """DeepSeek's templates paste in a call's arguments, so they must already be JSON text."""
    null_beside_calls: bool = False
    """Some show calls only where `content` is null."""
    one_text_beside_calls: bool = False
    """gpt-oss's treats text before a call as reasoning, and rejects a message that has both."""

    def convert(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = dict(message)
            if self.arguments_as_text:
                message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
            if self.one_text_beside_calls and message["content"] and message.get("thinking"):
                both = f"{message['thinking']}\n\n{message['content']}"
                message |= dict.fromkeys(REASONING_KEYS, both) | {"content": ""}
            if self.null_beside_calls:
                message["content"] = None
        if self.content_as_parts and isinstance(message["content"], str):
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def with_call_ids(self, messages: list[Message]) -> list[Message]:
        """Give calls the ids that the template needs. Results without an id follow call order."""
        if self.call_ids == "optional":
            return messages
        converted, new_ids = [], {}
        unanswered: deque[str] = deque()
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                calls = []
                for number, call in enumerate(message["tool_calls"]):
                    old = call.get("id")
                    new_ids[str(old)] = self._usable_id(old, [index, number, call])
                    calls.append(call | {"id": new_ids[str(old)]})
                message = message | {"tool_calls": calls}
                unanswered = deque(call["id"] for call in calls)
            elif message["role"] == "tool":
                old, by_order = message.get("tool_call_id"), unanswered and unanswered.popleft()
                new = by_order if old is None else new_ids.get(str(old))
                message = message | {"tool_call_id": new or self._usable_id(old, index)}
            converted.append(message)
        return converted

    def _usable_id(self, given: Any, seed: Any) -> Any:
        if given is not None and (self.call_ids == "required" or len(str(given)) == ID_LENGTH):
            return given
        return hashlib.sha256(ascii(seed).encode()).hexdigest()[:ID_LENGTH]


def find_dialect(render: Callable[[list[Message]], str]) -> Dialect:
    """The dialect with the fewest conversions in which the template shows everything."""

    def shows(dialect: Dialect, messages: list[Message], *markers: str) -> bool:
        try:
            text = render([dialect.convert(one) for one in dialect.with_call_ids(messages)])
        except RowError:
            return False
        return all(marker in text for marker in markers)

    chat, texts = [probes.question(), probes.answer()], (probes.QUESTION, probes.ANSWER)
    parts = not shows(Dialect(), chat, *texts) and shows(Dialect(True), chat, *texts)
    calling = [probes.question(), probes.answer("", calls=1), probes.result()]
    with_id = probes.answer("") | {"tool_calls": [probes.call() | {"id": "call_1"}]}
    calling += [with_id, probes.result() | {"tool_call_id": "call_1"}]
    switches = (False, True)
    for null, text, ids in itertools.product(switches, switches, _CALL_IDS):
        dialect = Dialect(parts, ids, text, null)
        if shows(dialect, calling, probes.FUNCTION, probes.ARGUMENT):
            both = [probes.question(), probes.answer(reasoning=True, calls=1)]
            return dialect._replace(one_text_beside_calls=not shows(dialect, both))
    return Dialect(parts)


_CALL_IDS: tuple[Any, ...] = ("optional", "required", "nine characters")


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}
