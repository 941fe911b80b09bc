"""Each answer is trained whole, after the prompt that Transformers gives it at inference.

To test every template that TRL ships too, set CHAT_TEMPLATES to its `trl/chat_templates` folder.
"""

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from tests.data.examples import chat_templates as templates
from tests.data.examples.chat_templates import HEADER, answer, call, system, user
from tests.data.examples.encoding import Pair
from titanlite.config.schema import DataFormat
from titanlite.data.examples.chat import ChatTemplate
from titanlite.data.examples.encoder import Encoder
from titanlite.data.reading.rows import Row
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.errors import JobError

END = "<|im_end|>"
TOKEN = re.compile(r"</s>|<\|\w+\|?>|<\w+\|>|<｜[^<>\s]+｜>|<\w+_of_\w+>|</assistant>")  # noqa: RUF001
EMPTY_BLOCK = re.compile(r"((<think>\s*)?</think>\s*|<\|channel>thought\n<channel\|>)\Z")
PARAMETERS = {"type": "object", "properties": {"part": {"type": "string", "description": "Which"}}}
SCHEMA = {"name": "stock", "description": "Count a part", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": SCHEMA}]


def thought(text):
    return dict.fromkeys(["reasoning_content", "thinking", "reasoning"], text)


def calling(*numbers, content="", **fields):
    calls = [call("stock", {"part": f"part{n}x"}) | {"id": f"{n:09}"} for n in numbers]
    results = [
        {"role": "tool", "content": f"count{n}x", "tool_call_id": f"{n:09}"} for n in numbers
    ]
    return [answer(content, tool_calls=calls, **fields), *results]


def exchanges(*answers):
    return [message for n, one in enumerate(answers) for message in (user(f"ask{n}x"), one)]


PLAIN_CHATS = [
    exchanges(answer("say1x")),
    exchanges(*(answer(f"say{n}x") for n in range(8))),
    exchanges(answer("say1x", **thought("why1x")), answer("say2x", **thought("why2x"))),
    exchanges(*(answer(f"<think>\nwhy{n}x\n</think>\n\nsay{n}x") for n in range(2))),
]
OTHER_CHATS = [
    [system("rule1x"), *exchanges(answer("say1x"), answer("say2x"))],
    [user("ask1x"), *calling(1, 2), answer("say1x")],
    [user("ask1x"), *(message for n in range(7) for message in calling(n)), answer("say1x")],
    [
        *(user("ask1x"), *calling(1, content="say0x", **thought("why0x"))),
        *(answer("say1x", **thought("why1x")), user("ask2x"), *calling(2), answer("say2x")),
    ],
]
OWN = ["PLAIN", "WITH_TOOLS", "NUMBERED", "BRACKETS", "THINKING", "CALLS_END_OTHERWISE"]
OWN += ["OPEN_THINK", "NO_END", "CHANNELS", "TRANSCRIPT", "CALLS_OR_TEXT"]
SOURCES = {name: getattr(templates, name) for name in OWN}
if folder := os.environ.get("CHAT_TEMPLATES"):
    SOURCES |= {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))}


def encoder_for(source):
    """With a token for each byte, trained spans start and end exactly where their text does."""
    tokenizer = load_tokenizer("bytes")
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    roles = ["<|user|>", "<|assistant|>", "<|tool|>"]
    backend.add_special_tokens(sorted({*TOKEN.findall(source), *roles}))
    tokenizer = replace(tokenizer, backend=backend, chat_template=source)
    return Encoder(DataFormat(), tokenizer, tokenizer.vocab_size)


def trained_answers(encoder, messages, tools=None):
    """The text before each run of trained tokens, and the ids of the run."""
    for example in encoder.encode([Row({"messages": messages, "tools": tools}, "line 1")]):
        start = 0
        for trained, run in itertools.groupby(example.labels.tolist(), lambda label: label != -100):
            ids = list(run)
            if trained:
                yield encoder.tokenizer.decode(example.input_ids[:start]), ids
            start += len(ids)


def words(value):
    return set(re.findall(r"(?:ask|say|why|part|count|rule)\dx", str(value)))


@pytest.mark.parametrize("name", SOURCES)
def test_every_answer_follows_its_inference_prompt_and_keeps_its_text(name):
    source = SOURCES[name]
    encoder = encoder_for(source)
    named, decode = encoder.tokenizer.named, encoder.tokenizer.decode
    convert = ChatTemplate(source, named, "2001-02-03").dialect.convert

    def prompt_for(messages, tools):
        rendered, _ = render_jinja_template(
            [list(map(convert, messages))], tools, None, source, add_generation_prompt=True, **named
        )
        return rendered[0]

    chats = [(chat, None) for chat in PLAIN_CHATS + OTHER_CHATS] + [(OTHER_CHATS[-1], TOOLS)]
    for messages, tools in chats:
        places = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        try:
            found = list(trained_answers(encoder, messages, tools))
        except JobError:
            assert messages not in PLAIN_CHATS
            try:
                last = prompt_for(messages[: places[-1]], tools)
            except Exception:  # The template rejects the prompt, so stopping is right.
                continue
            needed = {word for word in words(messages[:-1]) if word[:3] not in ("why", "say")}
            assert needed - words(last) or (tools and "Count a part" not in last)
            continue
        assert len(found) == len(places)
        for place, (before, ids) in zip(places, found, strict=True):
            prompt, is_last = prompt_for(messages[:place], tools), place == places[-1]
            plain = not is_last and "why" not in str(messages[place])
            assert before == prompt or (plain and before == EMPTY_BLOCK.sub("", prompt))
            assert words(decode(ids)) == words(messages[place])
            assert not set(ids[:-1]) & set(encoder.stop_ids)
            assert ids[-1] in encoder.stop_ids or (name == "TRANSCRIPT" and not is_last)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (answer("<think>\nAdd.\n</think>\n\n6"), "Add.\n</think>\n\n6"),
        (answer("Add.</think>6"), "Add.</think>6"),
        (answer("6", reasoning_content="Add."), "Add.\n</think>\n\n6"),
        (answer("6"), "</think>\n\n6"),
    ],
)
def test_an_answer_continues_the_reasoning_block_that_its_prompt_opens(message, expected):
    encoder = encoder_for(templates.OPEN_THINK)
    [(before, ids)] = trained_answers(encoder, [user("2 times 3?"), message])
    assert before.endswith(HEADER + "<think>\n")
    assert encoder.tokenizer.decode(ids) == expected + END
    assert encoder.tokenizer.decode(encoder.encode_prompt("2 times 3?")) == before


@pytest.mark.parametrize(
    ("name", "stops"),
    [("NO_END", "<|user|><|tool|>"), ("CHANNELS", "</s><|call|>"), ("TRANSCRIPT", "")],
)
def test_generation_stops_only_where_an_answer_ends(name, stops):
    encoder = encoder_for(SOURCES[name])
    assert encoder.tokenizer.decode(encoder.stop_ids) == stops + "<|end_of_text|>"


def test_calls_get_the_ids_that_the_template_demands_and_results_refer_to_them(tmp_path):
    check = "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}{{ call.id }}"
    pair = Pair(tmp_path, templates.BRACKETS.replace("</call>", check + "</call>"))
    for ids in ([None, None], ["call_long_name_1", "call_long_name_2"]):
        calls = [call("stock", {"part": "bolt"}) | {"id": one} for one in ids]
        results = [{"role": "tool", "content": "7", "tool_call_id": one} for one in ids]
        [text] = pair.shown(
            messages=[user("?"), answer("", tool_calls=calls), *results, answer("7")]
        )
        written = re.findall(r"}(\w{9})</call>", text)
        assert len(set(written)) == 2
        assert re.findall(r"7 for (\w+)", text) == written


def test_messages_are_spelled_as_the_template_reads_them(tmp_path):
    parts = templates.WITH_TOOLS.replace("m.content", "m.content | map(attribute='text') | join")
    source = parts.replace("call.function | tojson", "call.function.name + call.function.arguments")
    pair = Pair(tmp_path, source)
    example = pair.example(messages=[user("?"), *calling(1), answer("One.")])
    assert pair.trained(example) == ['<call>stock{"part": "part1x"}</call>' + END, "One." + END]


def test_a_prompt_that_depends_on_a_switch_in_the_question_is_followed(tmp_path):
    switch = (
        "{% if add_generation_prompt and '/short' in messages[-1].content %}Briefly: {% endif %}"
    )
    pair = Pair(tmp_path, templates.PLAIN + switch)
    for question, prefix in (("Why?", ""), ("Why? /short", "Briefly:")):
        [text] = pair.shown(prompt=question, completion="the end")
        assert HEADER + prefix + "⟦" in text
