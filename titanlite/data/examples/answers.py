"""Write one answer as the model must: after the prompt of inference, with all of its text.

Usually that is the difference between two renderings: the conversation up to the answer with the
generation prompt, and the conversation including the answer. But many templates write a finished
answer differently. DeepSeek-R1's prompt ends with `<think>`, and its finished answers have their
reasoning removed. Then the answer is rendered with a marker for its text, to learn what the
template writes around it, and the real reasoning and text take the marker's place.
"""

from functools import cache
from typing import NamedTuple

from titanlite.data.examples import probes
from titanlite.data.examples.chat import ChatTemplate
from titanlite.data.examples.columns import RowError
from titanlite.data.examples.endings import Endings
from titanlite.data.examples.labels import shared_length
from titanlite.data.examples.messages import REASONING_KEYS, Conversation, Message
from titanlite.data.examples.reasoning import ReasoningTags


class Turn(NamedTuple):
    prompt: str
    answer: str
    """It includes the token that ends the turn."""


class AnswerWriter:
    def __init__(self, template: ChatTemplate, endings: Endings, tags: ReasoningTags) -> None:
        self._template, self._endings, self._tags = template, endings, tags
        self._shows_all_text = cache(self._probe_all_text)

    def turn(self, conversation: Conversation, index: int, rendered: str | None = None) -> Turn:
        """`rendered` is the rendering of the messages through `index`, if the caller has it."""
        history, message = conversation.messages[:index], conversation.messages[index]
        try:
            prompt = self._template.render(conversation.with_messages(history), True)
        except RowError:
            if any(earlier["role"] == "user" for earlier in history):
                raise
            return self._greeting(conversation, index)
        if not history:
            return self._greeting(conversation, index)
        return Turn(prompt, self.answer(conversation, history, prompt, message, rendered))

    def answer(
        self,
        conversation: Conversation,
        history: list[Message],
        prompt: str,
        message: Message,
        rendered: str | None = None,
    ) -> str:
        """`message` as it continues `prompt`, which is the generation prompt after `history`."""
        if rendered is None:
            rendered = self._template.render(conversation.with_messages([*history, message]))
        if rendered.startswith(prompt):
            text = rendered[len(prompt) :]
            if self._holds_all_text(text, message):
                return self._endings.close(text, "tool_calls" in message)
        elif not rendered.startswith(prompt.removesuffix(self._tags.prefill(prompt))):
            # The answer changes how the history is rendered: Mistral's system message vanishes.
            alone = [probes.question()]
            if history != alone:
                own = self._template.render(conversation.with_messages(alone), True)
                if self._tags.prefill(own) == self._tags.prefill(prompt):
                    return self.answer(conversation, alone, own, message)
        return self._build(conversation, history, prompt, message)

    def _holds_all_text(self, text: str, message: Message) -> bool:
        content, reasoning = message["content"], message.get("reasoning_content", "").strip()
        has_calls = "tool_calls" in message
        # A short text can be found by chance, so the template must also pass a test with markers.
        if (reasoning or has_calls) and not self._shows_all_text(
            bool(content.strip()), bool(reasoning), has_calls
        ):
            return False
        if content not in text and not all(piece in text for piece in self._tags.pieces(content)):
            return False
        return reasoning in text

    def _probe_all_text(self, has_content: bool, has_reasoning: bool, has_calls: bool) -> bool:
        message = probes.answer(probes.ANSWER * has_content, has_reasoning, int(has_calls))
        text = self._template.probe([probes.question(), message])
        return probes.ANSWER * has_content in text and probes.REASONING * has_reasoning in text

    def _build(
        self, conversation: Conversation, history: list[Message], prompt: str, message: Message
    ) -> str:
        """Render the answer with a marker for its text, then put the real text in its place."""
        content, has_calls = message["content"], "tool_calls" in message
        marked = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        marked["content"] = probes.ANSWER if content.strip() or not has_calls else ""
        written = self._text_after_header(conversation, history, prompt, marked)
        if written is None:
            alone = [probes.question()]
            own = self._template.render(conversation.with_messages(alone), True)
            rendered = self._template.render(conversation.with_messages([*alone, marked]))
            written = rendered[shared_length([own, rendered]) :]
        written = self._endings.close(self._tags.without_empty_block(written), has_calls)

        prefill, reasoning = self._tags.prefill(prompt), message.get("reasoning_content", "")
        before, found, after = written.partition(probes.ANSWER)
        if not found and not has_calls:
            raise RowError(
                "the chat template does not show the text of an answer. "
                "Name another in data.chat_template."
            )
        if not found:  # The template shows only the calls, and the text goes before them.
            before, after = "", ("\n" if content.strip() else "") + written
        if prefill and before.strip():  # The block must be closed before the template's own text.
            return self._tags.write(prefill, reasoning, before + content.strip()) + after
        return before + self._tags.write(prefill, reasoning, content.strip()) + after

    def _text_after_header(
        self, conversation: Conversation, history: list[Message], prompt: str, marked: Message
    ) -> str | None:
        """What the template writes for `marked` after the answer's header."""
        header = prompt.removesuffix(self._tags.prefill(prompt))
        rendered = self._template.render(conversation.with_messages([*history, marked]))
        return rendered[len(header) :] if rendered.startswith(header) else None

    def _greeting(self, conversation: Conversation, index: int) -> Turn:
        """Inference has no prompt for an answer before any question, so the rendering decides."""
        messages, message = list(conversation.messages), conversation.messages[index]
        if "tool_calls" in message:
            raise RowError("the conversation starts with a tool call. Put a user's message first.")
        messages[index] = probes.answer()
        rendered = self._template.render(conversation.with_messages(messages))
        prompt, _, rest = rendered.partition(probes.ANSWER)
        space, found, _ = rest.partition(self._endings.answer or rest[:1] or " ")
        ending = (space if found and space.isspace() else "") + self._endings.answer
        content, reasoning = message["content"], message.get("reasoning_content", "")
        if prompt + content not in self._template.render(conversation):
            content = content.strip()
        return Turn(prompt, self._tags.write("", reasoning, content) + ending)
