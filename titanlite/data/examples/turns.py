"""Put the answers of a conversation into as few texts as the chat template allows.

Each answer must follow the prompt that inference gives it. Where the whole conversation starts
with that prompt and that answer, the answer is trained there. Otherwise it gets a text of its own.
For example, Qwen3's template removes the reasoning of earlier answers, so two exchanges with
reasoning become two texts, trained only inside the brackets:

    user: Q1  assistant: [<think>R1</think> A1]
    user: Q1  assistant: A1  user: Q2  assistant: [<think>R2</think> A2]
"""

import itertools
from typing import NamedTuple

from titanlite.data.examples import probes
from titanlite.data.examples.answers import AnswerWriter, Turn
from titanlite.data.examples.chat import ChatTemplate
from titanlite.data.examples.columns import RowError
from titanlite.data.examples.coverage import Coverage
from titanlite.data.examples.endings import find_endings
from titanlite.data.examples.frames import Frames
from titanlite.data.examples.labels import shared_length
from titanlite.data.examples.messages import Conversation, Part
from titanlite.data.examples.reasoning import ReasoningTags
from titanlite.data.tokenizers.tokenizer import Span, Tokenizer

FEW_ANSWERS = 6
"""Up to this many, rendering the history again for each answer is the quickest way."""
MAX_SEPARATE_ANSWERS = 500
MAX_SEPARATE_CHARACTERS = 2**26
"""Limits on a conversation whose history must be rendered again for each answer."""


class ChatText(NamedTuple):
    text: str
    spans: list[Span]
    """The trained characters, in order."""


class TurnPlanner:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tags = template, ReasoningTags(template.source)
        self.endings, self.coverage = find_endings(template, tokenizer), Coverage(template)
        self._writer = AnswerWriter(template, self.endings, self._tags)
        self._frames = Frames(
            template.source,
            self._tags.close,
            lambda made_up: self._plan(made_up, template.render(made_up), train_all=False),
        )
        self._eos = tokenizer.named["eos_token"]
        endings = (ending.strip() for ending in self.endings[:3])
        self.stop_tokens = tuple(ending for ending in endings if ending in tokenizer.added)

    def whole_text(self, conversation: Conversation) -> str:
        conversation.messages = self._template.dialect.with_call_ids(conversation.messages)
        return self._template.render(conversation)

    def texts(self, conversation: Conversation, train_all: bool) -> list[ChatText]:
        whole = self.whole_text(conversation)
        if not train_all and (spans := self._frames.spans(conversation, whole)):
            return [ChatText(whole, spans)]
        return self._plan(conversation, whole, train_all)

    def _plan(self, conversation: Conversation, whole: str, train_all: bool) -> list[ChatText]:
        messages = conversation.messages
        trained = range(len(messages)) if train_all else conversation.trained
        self.coverage.check(conversation, trained[-1] + 1)
        answers = [index for index in trained if messages[index]["role"] == "assistant"]
        texts = self._place_answers(conversation, answers, whole)
        if train_all:
            return _with_everything_trained([self._with_stop(text) for text in texts])
        texts = [self._with_stop(text) for text in texts if text.spans]
        if len(answers) < len(trained):
            others = [index for index in trained if messages[index]["role"] != "assistant"]
            spans = self._other_spans(conversation, others, whole)
            if texts and texts[-1].text.startswith(whole[: spans[-1][1]]):
                return [*texts[:-1], ChatText(texts[-1].text, sorted(texts[-1].spans + spans))]
            texts.append(ChatText(whole, spans))
        return texts

    def _place_answers(
        self, conversation: Conversation, answers: list[int], whole: str
    ) -> list[ChatText]:
        """Go from the last answer to the first, and start a new text where one does not fit."""
        texts, characters = [ChatText(whole, [])], 0  # `texts` and their spans are built backwards.
        known: dict[int, Span] = {}
        for index in reversed(answers):
            is_last = index == len(conversation.messages) - 1
            if (span := known.get(index)) is None:
                turn = self._writer.turn(conversation, index, whole if is_last else None)
                if (span := self._find(turn, texts[-1].text, exact=is_last)) is None:
                    texts = [] if index == answers[-1] else texts  # Then `whole` is of no use.
                    texts.append(ChatText(turn.prompt + turn.answer, []))
                    span = len(turn.prompt), len(texts[-1].text)
                    characters += span[1]
            if index in conversation.parts:
                spans = _trained_parts(texts[-1].text, span, conversation.parts[index])
                texts[-1].spans.extend(reversed(spans))
            else:
                texts[-1].spans.append(span)
            if index == answers[-1] and len(answers) > FEW_ANSWERS:
                known = self._spans_from_excerpts(conversation, index, texts[-1].text)
            if (not known and len(answers) > MAX_SEPARATE_ANSWERS) or (
                characters > MAX_SEPARATE_CHARACTERS and len(texts) > 1
            ):
                raise RowError(
                    f"the chat template needs the history rendered again for each of the "
                    f"{len(answers):,} answers. That is limited to {MAX_SEPARATE_ANSWERS} answers "
                    f"and {MAX_SEPARATE_CHARACTERS:,} characters in all. Split the conversation."
                )
        for text in texts:
            text.spans.reverse()
        return texts[::-1]

    def _find(self, turn: Turn, text: str, exact: bool = False) -> Span | None:
        """Where `text` holds the answer, if it holds it after its prompt.

        Unless `exact` is set, `text` may lack an empty reasoning block, which Qwen3's template
        adds to the last answer only, and may end the answer as earlier answers are ended.
        """
        start = len(turn.prompt)
        if text.startswith(turn.prompt) and text.startswith(turn.answer, start):
            return start, start + len(turn.answer)
        if exact or (after := self._after_prompt(turn.prompt, text, 0)) is None:
            return None
        answer = self._tags.without_empty_block(turn.answer)
        if after != start and (self._tags.close in answer or "</think>" in answer):
            return None  # The block is not empty, so the prompt matters.
        as_earlier = answer.removesuffix(self.endings.answer) + self.endings.earlier_answer
        for form in (turn.answer, answer, as_earlier):
            if text.startswith(form, after):
                return after, after + len(form)
        return None

    def _after_prompt(self, prompt: str, text: str, start: int) -> int | None:
        """Where `prompt` ends, if `text` has it at `start` with or without a final empty block."""
        if not text.startswith(prompt, start):
            prefill = self._tags.prefill(prompt)
            prompt = prompt.removesuffix(prefill)
            if self._tags.close not in prefill or not text.startswith(prompt, start):
                return None
        return start + len(prompt)

    def _spans_from_excerpts(
        self, conversation: Conversation, last: int, text: str
    ) -> dict[int, Span]:
        """Find the answers before `last` in `text`, in time that is linear in their number.

        Each answer is rendered in a short excerpt: the opening of the conversation, the answer,
        and the messages up to the next answer. The result counts only if the excerpts, joined
        together, are exactly `text`. If they are not, it is empty.
        """
        messages = conversation.messages
        roles = [message["role"] for message in messages[: last + 1]]
        first_question = roles.index("user") if "user" in roles else last
        answers = [n for n in range(first_question, last + 1) if roles[n] == "assistant"]
        opening, spans = messages[: answers[0]], {}
        excerpt = Conversation(opening, (conversation.tools or [])[:1], conversation.variables)
        try:
            first_prompt = self._template.render(conversation.with_messages(opening), True)
            position = self._after_prompt(first_prompt, text, 0)
            prompt = self._template.render(excerpt, True)
            for index, following in itertools.pairwise(answers):
                answer = self._writer.answer(excerpt, opening, prompt, messages[index])
                shown = excerpt.with_messages(opening + messages[index:following])
                next_prompt = self._template.render(shown, True)
                span = self._find(Turn(prompt, answer), next_prompt)
                if position is None or span is None:
                    return {}
                spans[index] = position, position + span[1] - span[0]
                position = self._after_prompt(next_prompt[span[0] :], text, position)
        except RowError:
            return {}
        return {} if position is None else spans

    def _other_spans(self, conversation: Conversation, others: list[int], whole: str) -> list[Span]:
        """Where `whole` holds the messages of other roles that the row asks to have trained."""
        marked = list(conversation.messages)
        for index in others:
            marked[index] = marked[index] | {"content": probes.ANSWER}
        frames = self._template.render(conversation.with_messages(marked)).split(probes.ANSWER)
        spans, position = [], 0
        for index, frame in zip(
            others, itertools.chain(frames, itertools.repeat(whole)), strict=False
        ):
            content, start = str(conversation.messages[index]["content"]), position + len(frame)
            content = content if whole.startswith(content, start) else content.strip()
            if not whole.startswith(frame + content, position):
                raise RowError(
                    f"message {index + 1} has `train` set, but the chat template changes its "
                    "text. Remove the key, or name another template in data.chat_template."
                )
            position = start + len(content)
            stop = position + len(self.endings.answer) * whole.startswith(
                self.endings.answer, position
            )
            spans += _trained_parts(whole, (start, stop), conversation.parts.get(index, []))
        return spans

    def _with_stop(self, chat: ChatText) -> ChatText:
        """Generation stops only at a token. Where answers end with other text, add the EOS."""
        if not chat.spans or chat.text.endswith(
            (*self.stop_tokens, self._eos), 0, chat.spans[-1][1]
        ):
            return chat
        start, stop = chat.spans[-1]
        spans = [*chat.spans[:-1], (start, stop + len(self._eos))]
        return ChatText(chat.text[:stop] + self._eos, spans)


def _trained_parts(text: str, span: Span, parts: list[Part]) -> list[Span]:
    """`span` without the parts of its message that are not trained."""
    (start, stop), spans = span, []
    position = max(start, text.rfind("".join(part.text for part in parts).strip(), start, stop))
    for part in parts:
        # The template may have trimmed the message, or changed the space around its reasoning.
        for piece in (part.text, part.text.rstrip(), part.text.lstrip(), part.text.strip()):
            found = text.find(piece, position, stop)
            if found == position or (found > position and piece == part.text.strip()):
                break
        else:
            raise RowError(
                "a message is trained only in part, but the chat template changes its text. "
                "Train all of it, or name another template in data.chat_template."
            )
        position = found + len(piece)
        if not part.trained:
            spans.append((start, found))
            start = position
    return [(low, high) for low, high in (*spans, (start, stop)) if low < high]


def _with_everything_trained(texts: list[ChatText]) -> list[ChatText]:
    """Train all of the first text, and of each later one what it does not repeat."""
    starts = [0] + [
        min(shared_length([earlier.text, later.text]), later.spans[0][0])
        for earlier, later in itertools.pairwise(texts)
    ]
    return [ChatText(t.text, [(n, len(t.text))]) for t, n in zip(texts, starts, strict=True)]
