"""The tags around a model's reasoning, and what a prompt has already written of them."""

import re

# The opening tag, the closing tag, and the white space that usually follows a block.
_KNOWN_TAGS = [
    ("<think>", "</think>", "\n\n"),
    ("<|channel>thought", "<channel|>", ""),
    ("[THINK]", "[/THINK]", ""),
]
_LONGEST_PREFILL = 48


class ReasoningTags:
    def __init__(self, template_source: str) -> None:
        used = (tags for tags in _KNOWN_TAGS if tags[1] in template_source)
        self.open, self.close, self._gap = next(used, _KNOWN_TAGS[0])
        open, close = re.escape(self.open), re.escape(self.close)
        self._prefill = re.compile(rf"(?:{open}\s*(?:{close}\s*)?|{close}\s*)\Z")
        self._empty_block = re.compile(rf"\s*(?:{open}\s*)?{close}(\s*)")

    def prefill(self, prompt: str) -> str:
        """The end of a prompt that opens a block, or holds an empty one to turn reasoning off."""
        match = self._prefill.search(prompt, max(0, len(prompt) - _LONGEST_PREFILL))
        return match[0] if match else ""

    def without_empty_block(self, answer: str) -> str:
        match = self._empty_block.match(answer)
        return answer[match.end() :] if match else answer

    def pieces(self, content: str) -> list[str]:
        """The reasoning and the reply in `content`. A template may change the space around them."""
        if self.close not in content:
            return [content.strip()]
        reasoning, _, reply = content.partition(self.close)
        return [reasoning.strip().removeprefix(self.open).strip(), reply.strip()]

    def write(self, prefill: str, reasoning: str, content: str) -> str:
        """The reasoning and the content, as they continue a prompt that ends with `prefill`."""
        is_open = bool(prefill) and self.close not in prefill
        if reasoning := reasoning.strip():
            opening = "" if is_open else self.open + "\n"
            return f"{opening}{reasoning}\n{self.close}{self._gap}{content}"
        if not is_open:
            return content
        if self.close in content:
            rest = content.lstrip().removeprefix(self.open)
            return rest.lstrip() if prefill[-1].isspace() else rest
        return self.close + (self._gap if prefill[-1].isspace() else "") + content
