"""The tokens with which a chat template ends an answer, learned by rendering small examples."""

import re
from typing import NamedTuple

from titanlite.data.examples import probes
from titanlite.data.examples.chat import ChatTemplate
from titanlite.data.tokenizers.tokenizer import Tokenizer

_LOOKS_LIKE_A_TOKEN = re.compile(r"<[^<>\s]+>")


class Endings(NamedTuple):
    answer: str
    """Ends the last answer: `<|im_end|>` in ChatML. Empty if the template has no such mark."""
    earlier_answer: str
    """Ends an answer that another message follows. Most templates use the same token."""
    call: str
    """Ends an answer that calls tools."""
    trailer: str
    """What the template writes after the last answer's ending, such as a line break."""

    def close(self, text: str, has_calls: bool) -> str:
        """The rendered `text` of a final answer, ending exactly where the model should stop."""
        ending = self.call if has_calls else self.answer
        for candidate in (text.removesuffix(self.trailer), text, text.rstrip()):
            if candidate.endswith((ending, self.answer)):
                return candidate
        return text + ending


def find_endings(template: ChatTemplate, tokenizer: Tokenizer) -> Endings:
    """A token can end an answer only if it never stands inside one.

    gpt-oss writes `<|end|>` between its reasoning and its reply, so it must stop at `<|return|>`.
    GLM writes nothing after an answer: it stops at `<|user|>`, the start of the next turn.
    """
    added = tokenizer.backend.get_added_tokens_decoder().values()
    names = sorted((token.content for token in added if token.special), key=len, reverse=True)
    special = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def tokens(text: str) -> list[str]:
        return special.findall(text) or _LOOKS_LIKE_A_TOKEN.findall(text)

    def between(first: str, second: str | None, *messages: dict) -> str:
        """What the template writes between two markers, or from the first one to the end."""
        _, found, rest = template.probe([probes.question(), *messages]).partition(first)
        if second is None:
            return rest if found else ""
        return rest.partition(second)[0] if second in rest else ""

    inside = between(probes.REASONING, probes.ANSWER, probes.answer(reasoning=True))
    inside += between(probes.ARGUMENT, probes.ARGUMENT, probes.answer("", calls=2))

    def first_ending(text: str) -> str:
        return next((token for token in tokens(text) if token not in inside), "")

    def next_turn_token(text: str) -> str:
        """The special token that `text` starts with, and any white space before it."""
        token = special.match(text.lstrip())
        return text[: text.index(token[0])] + token[0] if token else ""

    after_last = between(probes.ANSWER, None, probes.answer())
    after_earlier = between(probes.ANSWER, probes.QUESTION, probes.answer(), probes.question())
    if answer := first_ending(after_last) or "".join(tokens(after_last)[-1:]):
        trailer = after_last.partition(answer)[2]
        other = tokens(after_earlier)[:1] if answer not in after_earlier else []
        earlier = first_ending("".join(other)) or answer
    elif after_last.strip():  # Plain text ends the answer.
        answer = earlier = after_last.rstrip()
        trailer = after_last.removeprefix(answer)
    else:  # Nothing does.
        answer = earlier = next_turn_token(after_earlier.removeprefix(after_last)) or after_last
        trailer = ""

    calling = probes.answer("", calls=1)
    after_call = between(probes.ARGUMENT, None, calling)
    call = answer
    if after_call and not (answer and answer in after_call):
        before_result = between(probes.ARGUMENT, probes.RESULT, calling, probes.result())
        call = first_ending("".join(tokens(after_call.removesuffix(trailer))[-1:]))
        if not call and answer not in after_last and before_result.startswith(after_call):
            call = next_turn_token(before_result.removeprefix(after_call))
    return Endings(answer, earlier, call or answer, trailer)
