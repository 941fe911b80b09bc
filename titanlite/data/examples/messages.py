"""Convert the message formats of other trainers to the one that chat templates read."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from titanlite.data.examples.columns import RowError, as_text, is_blank, parsed

Message = dict[str, Any]

_CALLERS = ["function_call", "tool_call"]
"""Speakers whose text is a tool call."""
_SPEAKERS = {
    "system": ["system", "developer"],
    "user": ["user", "human"],
    "assistant": ["assistant", "gpt", "model", "bot", "chatgpt", *_CALLERS],
    "tool": [
        *("tool", "tool_response", "function", "function_response"),
        *("observation", "observations", "ipython"),
    ],
}
ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
BODY_KEYS = {"content", "value", "tool_calls", "function_call", "tool_call_id", "refusal"}
BODY_KEYS.update(REASONING_KEYS)
_LOSS_KEYS = ("weight", "loss", "loss_scale", "train", "training")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
_CALL_TAGS = re.compile(r"</?tool_call>")


class Part(NamedTuple):
    """A piece of a message's text, for messages of which only some pieces are trained."""

    text: str
    trained: bool


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None
    """The row's own `chat_template_kwargs`."""
    trained: list[int] = field(default_factory=list)
    """The indices of the messages that are trained."""
    parts: dict[int, list[Part]] = field(default_factory=dict)
    """The reasoning and content of each message that is trained only in part, by index."""

    def with_messages(self, messages: list[Message]) -> "Conversation":
        """Other messages, to be rendered with the same tools and template variables."""
        return Conversation(messages, self.tools, self.variables)


def read_conversation(turns: list[Any], context: int = 0) -> Conversation:
    """The first `context` turns are a prompt, so none of them is trained."""
    conversation = Conversation([])
    for number, turn in enumerate(turns):
        for simple_turn in _simple_turns(turn):
            _append(conversation, simple_turn, number >= context, can_merge=number != context)
    return conversation


def read_turns(cell: Any) -> list[Any]:
    turns = parsed(cell, "the conversation")
    if not turns or not isinstance(turns, list):
        raise RowError("the conversation must be a list of one or more messages.")
    return turns


def read_tools(cell: Any) -> list[dict[str, Any]] | None:
    """Templates expect OpenAI's form, `{"type": "function", "function": schema}`."""
    tools = []
    for tool in _objects(cell, "a tool"):
        if "function" not in tool and "name" in tool:
            renamed = {"input_schema": "parameters"}
            schema = {renamed.get(key, key): tool[key] for key in tool if key != "type"}
            tool = {"type": "function", "function": schema}
        tools.append(tool)
    return tools or None


def _simple_turns(turn: Any) -> list[Any]:
    """Split a turn that holds several messages: a question with its answer, or tool results."""
    if not isinstance(turn, dict):
        return [turn]
    if "role" not in turn and "from" not in turn:
        by_role = {ROLES.get(key): text for key, text in turn.items() if text is not None}
        if by_role.keys() >= {"user", "assistant"}:
            roles = [role for role in ("system", "user", "assistant") if role in by_role]
            flags = {key: turn[key] for key in turn if key not in ROLES}
            turns = [{"role": role, "content": by_role[role]} for role in roles]
            return [*turns[:-1], turns[-1] | flags]
    content = turn.get("content")
    if not isinstance(content, list) or "tool_result" not in map(_part_type, content):
        return [turn]
    results = [
        {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
        for part in content
        if _part_type(part) == "tool_result"
    ]
    others = [part for part in content if _part_type(part) != "tool_result"]
    return [*results, turn | {"content": others}] if others else results


def _append(conversation: Conversation, turn: Any, can_train: bool, can_merge: bool) -> None:
    # Templates ask `'tool_calls' in message`, which a null left in place would answer wrongly.
    items = turn.items() if isinstance(turn, dict) else ()
    fields = {key: value for key, value in items if value is not None}
    speaker = str(fields.pop("role", None) or fields.pop("from", "")).lower().replace("-", "_")
    if not speaker or (fields and not turn.keys() & BODY_KEYS):
        raise RowError(f"a message needs `role` and `content`, or `from` and `value`: {turn!r:.80}")
    if speaker not in ROLES:
        raise RowError(f"the role {speaker!r:.40} is none of {', '.join(ROLES)}.")
    role = ROLES[speaker]
    content = fields.pop("content") if "content" in fields else fields.pop("value", "")
    parts: list[Part] = []
    if not fields and isinstance(content, str) and speaker not in _CALLERS:  # The usual case.
        message, trained = {"role": role, "content": content}, role == "assistant"
    else:
        message, trained, parts = _read_message(speaker, content, fields)
    trained = trained and can_train

    messages = conversation.messages
    if speaker in _CALLERS and can_merge and messages and messages[-1]["role"] == "assistant":
        _merge_call(conversation, message, trained)
        return
    if trained:
        conversation.trained.append(len(messages))
        if not all(part.trained for part in parts):
            conversation.parts[len(messages)] = parts
    messages.append(message)


def _merge_call(conversation: Conversation, call: Message, trained: bool) -> None:
    """Calls that follow an assistant's turn belong to it: the model must not stop between them."""
    index, message = len(conversation.messages) - 1, conversation.messages[-1]
    if trained != (index in conversation.trained[-1:]):
        if not trained or "tool_calls" in message:
            raise RowError(
                "a tool call has another `loss` or `weight` than the turn that it continues, and "
                "the two are one answer. Give them the same value."
            )
        conversation.trained.append(index)
        conversation.parts[index] = [Part(message["content"], False)]
    message["content"] += call["content"]
    message["tool_calls"] = [*message.get("tool_calls", ()), *call.get("tool_calls", ())]


def _read_message(speaker: str, content: Any, fields: Message) -> tuple[Message, bool, list[Part]]:
    """The message, whether it is trained, and the parts of its text."""
    role, calls = ROLES[speaker], fields.pop("tool_calls", None) or fields.pop("function_call", [])
    reasoning = next((fields[key] for key in REASONING_KEYS if key in fields), None)
    if speaker in _CALLERS:
        content, calls = _split_call_text(content)
    calls = _objects(calls, "a tool call")
    if isinstance(content, list) and role == "assistant":  # Anthropic's blocks.
        calls += [part for part in content if _part_type(part) == "tool_use"]
        if thoughts := [part for part in content if _part_type(part) == "thinking"]:
            reasoning = "".join(as_text(part.get("thinking")) for part in thoughts)
        others = [part for part in content if _part_type(part) not in ("tool_use", "thinking")]
        content = others or ""
    content = fields.pop("refusal") if "refusal" in fields and not content else content
    if "audio" in fields:
        raise RowError("a message holds `audio`, and only text can be trained. Remove the key.")

    flags = {key: fields.pop(key) for key in _LOSS_KEYS if key in fields}
    if role == "tool" and isinstance(content, dict | list) and not _is_text_parts(content):
        parts = []  # The template writes it as JSON, and would quote it if we did too.
    else:
        parts = _parts(content, flags, fields.pop("train_detail", fields.pop("training_detail", 0)))
        content = "".join(part.text for part in parts)
    message = {"role": role, "content": content, **fields}
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if reasoning is not None:
        details = message.pop("reasoning_training_detail", None)
        thought = _parts(reasoning, {}, details)
        parts = thought + parts
        # Templates differ in the name that they read.
        message |= dict.fromkeys(REASONING_KEYS, "".join(part.text for part in thought))
    if role == "assistant":
        wanted = _is_trained(flags) and (bool(calls) or any(part.trained for part in parts))
        return message, wanted, parts
    # Only axolotl's keys can ask for another role to be trained. The others weigh answers.
    asked: Message = {key: flags[key] for key in ("train", "training") if key in flags}
    return message, bool(asked) and _is_trained(asked), parts


def _is_trained(fields: dict[str, Any]) -> bool:
    """Whether none of the keys that switch the loss off does so."""
    trained = True
    for key in _LOSS_KEYS:
        if (value := fields.get(key)) is None:
            continue
        if isinstance(value, str):
            value = {"true": 1, "1": 1, "false": 0, "0": 0}.get(value.lower(), value)
        if value not in (0, 1):
            raise RowError(
                f"a message has `{key}` = {value!r:.40}, but a token is either trained or not. "
                "Use 0 or 1, and give rows more weight with data.mix."
            )
        trained = trained and bool(value)
    return trained


def _part_type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _is_text_parts(content: Any) -> bool:
    is_list = isinstance(content, list) and bool(content)
    return is_list and all(_part_type(part) in _TEXT_PART_TYPES for part in content)


def _parts(content: Any, flags: dict[str, Any], details: Any) -> list[Part]:
    """Flags that are lists have a value for each piece of `content`, and are removed."""
    if lists := {key: flags.pop(key) for key in list(flags) if isinstance(flags[key], list)}:
        if not isinstance(content, list) or {*map(len, lists.values())} != {len(content)}:
            raise RowError(f"`{min(lists)}` is a list, so `content` must be one of equal length.")
        each = (
            dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)
        )
        return [Part(as_text(p), _is_trained(f)) for p, f in zip(content, each, strict=True)]
    pieces = content if isinstance(content, list) else []
    if _is_text_parts(pieces) or (pieces and all(map(_is_flagged_text, pieces))):
        parts = [Part(as_text(_part_text(piece)), _is_trained(piece)) for piece in pieces]
    elif media := [kind for kind in map(_part_type, pieces) if kind not in (None, "text")]:
        raise RowError(f"a message holds a part of type {media[0]!r}; only text can be trained.")
    else:
        parts = [Part(as_text(content), True)]
    return _detailed_parts("".join(part.text for part in parts), details) if details else parts


def _is_flagged_text(piece: Any) -> bool:
    has_flag = (
        isinstance(piece, dict) and "type" not in piece and piece.keys() & {"train", "weight"}
    )
    return bool(has_flag) and isinstance(_part_text(piece), str) and len(piece) == 2


def _part_text(piece: dict[str, Any]) -> Any:
    return piece.get("text") or piece.get("refusal") or piece.get("content") or piece.get("value")


def _detailed_parts(text: str, details: Any) -> list[Part]:
    """axolotl's ranges of characters, whose ends are inclusive. The rest is not trained."""
    try:
        ranges = sorted(
            (int(detail["begin_offset"]), int(detail["end_offset"]) + 1)
            for detail in _objects(details, "`train_detail`")
            if detail["train"]
        )
    except (KeyError, TypeError, ValueError) as error:
        raise RowError("`train_detail` needs `begin_offset`, `end_offset` and `train`.") from error
    parts, done = [], 0
    for start, stop in ranges:
        start = max(start, done)
        parts += [Part(text[done:start], False), Part(text[start : max(start, stop)], True)]
        done = max(start, stop)
    return [part for part in (*parts, Part(text[done:], False)) if part.text] or [Part("", True)]


def _split_call_text(text: Any) -> tuple[str, Any]:
    """LLaMA-Factory allows reasoning before a call's JSON, and `<tool_call>` tags around it."""
    if not isinstance(text, str) or not text.lstrip().startswith("<"):
        return "", text
    thought, close, calls = text.partition("</think>") if "<think>" in text else ("", "", text)
    return thought + close, [call for call in _CALL_TAGS.split(calls) if call.strip()]


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """One object or a list of them, any of which may be JSON text."""
    if is_blank(value := parsed(value, what)):
        return []
    items = [parsed(item, what) for item in (value if isinstance(value, list) else [value])]
    objects = [one for item in items for one in (item if isinstance(item, list) else [item])]
    if not all(isinstance(item, dict) for item in objects):
        raise RowError(f"{what} must be a JSON object: {value!r:.80}")
    return objects


def _call(call: dict[str, Any]) -> dict[str, Any]:
    call = {key: value for key, value in call.items() if value is not None}
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"a tool call has no `name`: {call!r:.80}")
    what = f"the `arguments` of the call to {function['name']}"
    given = function.get("arguments", function.get("parameters", function.get("input")))
    arguments = parsed(given, what) or {}
    if not isinstance(arguments, dict):
        raise RowError(f"{what} must be a JSON object: {arguments!r:.80}")
    outer = {key: call[key] for key in call if "function" in call or key == "id"}
    function = {"name": function["name"], "arguments": arguments}
    return {"type": "function", **outer, "function": function}
