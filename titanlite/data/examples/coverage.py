"""Check that a chat template shows every part of a conversation, and find the keys it ignores.

Whether a part is shown depends on the conversation's outline and not on its text. So the check
renders a made-up conversation with the same outline and a marker for each part, once per outline.
"""

import itertools
from functools import lru_cache

from titanlite.data.examples import probes
from titanlite.data.examples.chat import ChatTemplate
from titanlite.data.examples.columns import RowError
from titanlite.data.examples.messages import REASONING_KEYS, Conversation, Message

_Outline = tuple[tuple[str, bool, int], ...]
"""For each message: its role, whether it has text, and how many tools it calls."""

_CHECKED_KEYS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS}
_ADVICE = "Name another in data.chat_template, such as Qwen/Qwen2.5-7B-Instruct's, or remove"


class Coverage:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._first_missing = lru_cache(maxsize=1024)(self._find_missing)
        self._reads_key = lru_cache(maxsize=256)(self._probe_key)

    def check(self, conversation: Conversation, count: int) -> None:
        """Refuse the conversation if one of its first `count` messages, or a tool, is not shown."""
        messages = conversation.messages[:count]
        outline = [(m["role"], m["content"] != "", len(m.get("tool_calls", ()))) for m in messages]
        if not (missing := self._first_missing(tuple(outline), bool(conversation.tools))):
            return
        index, call = missing
        if index is None:
            raise RowError(f"the chat template does not render the tools. {_ADVICE} `tools`.")
        if call is not None:
            name = messages[index]["tool_calls"][call]["function"]["name"]
            raise RowError(
                f"the chat template does not render the tool call to {name}. {_ADVICE} the row."
            )
        raise RowError(
            f"the chat template does not render message {index + 1}, whose role is "
            f"{messages[index]['role']}. {_ADVICE} that message."
        )

    def note_unread_keys(self, conversation: Conversation, unread: set[str]) -> None:
        for message in conversation.messages:
            if len(message) > 2:
                for key in message.keys() - _CHECKED_KEYS:
                    if not self._reads_key(message["role"], key):
                        unread.add(f"{message['role']}.{key}")
        for name in conversation.variables or ():
            if name not in self._template.source:
                unread.add(f"chat_template_kwargs.{name}")

    def _probe_key(self, role: str, key: str) -> bool:
        messages = [{"role": "system", "content": "Rules"}] if role == "system" else []
        messages.append(probes.question())
        messages += [probes.answer("", calls=1), probes.result()] if role == "tool" else []
        messages.append(probes.answer())
        changed = [one | {key: "Value"} if one["role"] == role else one for one in messages]
        return self._template.probe(changed) != self._template.probe(messages)

    def _find_missing(
        self, outline: _Outline, has_tools: bool
    ) -> tuple[int | None, int | None] | None:
        """The index of the message and of its call. The message is None for the tools."""
        markers = map(probes.marker, itertools.count(probes.FIRST_FREE_MARKER))
        owners: dict[str, tuple[int | None, int | None]] = {}

        def mark(index: int | None, call: int | None = None) -> str:
            owners[marker := next(markers)] = index, call
            return marker

        messages: list[Message] = []
        for index, (role, has_text, calls) in enumerate(outline):
            # Text beside a call may be dropped from the history, as reasoning may.
            messages.append(
                {"role": role, "content": mark(index) if has_text and not calls else ""}
            )
            if calls:
                made_up = [probes.call(mark(index, n), mark(index, n)) for n in range(calls)]
                messages[-1]["tool_calls"] = made_up
        messages = self._template.dialect.with_call_ids(messages)
        tools = [probes.tool(mark(None))] if has_tools else None

        def shown(count: int, generation_prompt: bool) -> list[str]:
            conversation = Conversation(messages[:count], tools)
            return probes.MARKERS.findall(self._template.render(conversation, generation_prompt))

        seen = set(shown(len(messages), False))
        for marker, (owner, _) in owners.items():
            if marker not in seen:
                # Mistral's shows the system message only in a prompt, so look at the next one too.
                later = range((owner or 0) + 1, len(messages))
                answers = (n for n in later if messages[n]["role"] == "assistant")
                if (answer := next(answers, None)) is not None:
                    seen.update(shown(answer, True))
                if marker not in seen:
                    return owners[marker]
        return None
