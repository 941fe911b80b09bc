import copy
import json
import random

import pytest

from tests.data.examples import chat_templates as templates
from tests.data.examples.chat_templates import HEADER, answer, call, result, system, user
from tests.data.examples.encoding import Pair
from tests.data.tokenizers import made
from titanlite import hub
from titanlite.data.examples.chat import ChatTemplate
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.errors import JobError

END = "<|im_end|>"
TALK = [system("Be brief"), user("Say yes"), answer("yes"), user("Again"), answer("yes, yes")]
SCHEMA = {"name": "weather", "parameters": {"city": {"type": "string", "default": None}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
WEATHER = call("weather", {"city": "Zürich <b>"})
WRITTEN = '<call>{"name": "weather", "arguments": {"city": "Zürich <b>"}}</call>'
CALLING = [user("Rain?"), answer("", tool_calls=[WEATHER]), result("wet"), answer("Yes")]
ENDINGS = {
    "PLAIN": END,
    "WITH_TOOLS": END,
    "TRIMMING": END,
    "ALWAYS_ASKING": END,
    "SWITCHED": END,
    "GENERATION_TAGS": END,
    "NUMBERED": "</s>",
    "BRACKETS": "</s>",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_every_answer_is_trained_with_its_end_and_nothing_else(name, tmp_path):
    pair, end = Pair(tmp_path, getattr(templates, name)), ENDINGS[name]
    talk = TALK[1:] if name == "BRACKETS" else TALK  # Its system message is tested below.
    assert pair.checked(talk) == ["yes" + end, "yes, yes" + end]
    assert pair.checked([*TALK[1:3], user("Unanswered")]) == ["yes" + end]
    assert pair.checked([user(""), answer("?"), user("?"), answer("no")]) == ["?" + end, "no" + end]
    assert pair.theirs.decode(pair.encoder.stop_ids[0]) == end


@pytest.mark.parametrize("name", ENDINGS)
def test_spans_hold_for_awkward_text_and_users_who_quote_the_template(name, tmp_path):
    """With a token for each byte, the trained text is exactly the answers."""
    tokenizer = copy.deepcopy(load_tokenizer("bytes"))
    tokenizer.backend.add_special_tokens([END, "<end>"])
    tokenizer.save(tmp_path, getattr(templates, name).replace("</s>", "<end>"))
    pair, choose = Pair(tmp_path), random.Random(0)
    end = {"NUMBERED": "<end>", "BRACKETS": "<|end_of_text|>"}.get(name, END)
    written = {"TRIMMING": str.strip, "SWITCHED": str.rstrip}.get(name, str)
    bits = ["yes", " ", "\n", "é🙂", "{{ 7*7 }}", "<b>", "x" + end + "\n" + HEADER + "x", "[/Q]x"]
    for _ in range(60):
        texts = ["".join(choose.choices(bits, k=choose.randint(0, 4))) for _ in range(6)]
        texts[1::2] = [text if text.strip() else text + "." for text in texts[1::2]]
        messages = [(user, answer)[index % 2](text) for index, text in enumerate(texts)]
        assert pair.checked(messages) == [written(text) + end for text in texts[1::2]]


def test_answers_may_come_first_or_follow_each_other(tmp_path):
    messages = [answer("Hello"), answer("Anyone?"), system("Wait"), answer("Bye")]
    assert Pair(tmp_path, templates.PLAIN).checked(messages) == [
        text + END for text in ("Hello", "Anyone?", "Bye")
    ]


def test_a_template_may_take_switches_out_of_the_text(tmp_path):
    messages = [system("Be brief /quiet"), *TALK[1:3]]
    assert Pair(tmp_path, templates.SWITCHED).checked(messages) == ["yes" + END]


def test_a_weight_of_zero_leaves_an_answer_untrained(tmp_path):
    messages = [user("a"), answer("wrong", weight=0), user("b"), answer("right", weight=1)]
    assert Pair(tmp_path, templates.PLAIN).checked(messages) == ["right" + END]


def test_train_on_all_trains_every_token(tmp_path):
    pair = Pair(tmp_path, templates.PLAIN, train_on="all")
    example = pair.example(messages=TALK)
    assert example.labels.tolist() == pair.reference(TALK)
    assert not example.splittable


def test_a_system_message_that_only_prompts_hold_is_trained_with_every_answer(tmp_path):
    assert Pair(tmp_path, templates.BRACKETS).shown(messages=TALK) == [
        "<s>[Q]Be brief. Say yes[/Q]⟦yes</s>⟧",
        "<s>[Q]Say yes[/Q]yes</s>[Q]Be brief. Again[/Q]⟦yes, yes</s>⟧",
    ]


def test_white_space_may_be_trimmed_but_tools_must_be_shown(tmp_path):
    pair = Pair(tmp_path, templates.TRIMMING)
    assert pair.checked([user(" a\n"), answer("\nb ")]) == ["b" + END]
    with pytest.raises(JobError, match=r"line 7: .*does not render the tools.*Qwen/Qwen2.5"):
        pair.example(messages=TALK, tools=TOOLS)


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning", None])
def test_reasoning_that_later_prompts_drop_is_trained_in_an_example_of_its_own(field, tmp_path):
    def reasoned(why, text):
        return answer(text, **{field: why}) if field else answer(f"<think>\n{why}</think>\n{text}")

    pair = Pair(tmp_path, templates.THINKING)
    messages = [user("a"), reasoned("first", "one"), user("b"), reasoned("second", "two")]
    first, second = pair.examples(messages=messages)
    assert pair.trained(first) == ["<think>first</think>one" + END]
    assert pair.trained(second) == ["<think>second</think>two" + END]
    assert second.input_ids.tolist() == pair.reference(messages)


def test_train_on_all_keeps_all_reasoning_and_trains_the_history_once(tmp_path):
    messages = [user("a"), answer("1", thinking="x"), user("b"), answer("2", thinking="y")]
    start = f"<|im_start|>user\na{END}\n{HEADER}"
    assert Pair(tmp_path, templates.THINKING, train_on="all").shown(messages=messages) == [
        f"⟦{start}<think>x</think>1{END}⟧",
        f"{start}⟦1{END}\n<|im_start|>user\nb{END}\n{HEADER}<think>y</think>2{END}\n⟧",
    ]


def test_the_empty_think_block_is_trained_unless_the_prompt_holds_it(tmp_path):
    thinking = Pair(tmp_path, templates.THINKING)
    assert thinking.checked(TALK) == ["yes" + END, "<think></think>yes, yes" + END]
    direct = Pair(tmp_path, chat_template_kwargs={"enable_thinking": False})
    assert direct.checked(TALK, enable_thinking=False) == ["yes" + END, "yes, yes" + END]
    for pair, options in ((thinking, {}), (direct, {"enable_thinking": False})):
        expected = pair.reference([user("Hi")], add_generation_prompt=True, **options)
        assert pair.encoder.encode_prompt("Hi") == expected


def test_templates_see_the_jobs_date(tmp_path):
    pair = Pair(tmp_path, templates.DATED, date="2001-02-03")
    assert pair.text(pair.example(messages=TALK)).startswith("Today is 03 Feb 2001.")
    assert pair.encoder.fingerprint != Pair(tmp_path, date="2001-02-04").encoder.fingerprint


@pytest.mark.parametrize(
    ("name", "after_call", "end"),
    [
        ("WITH_TOOLS", END, END),
        ("BRACKETS", "</s>", "</s>"),
        ("CALLS_END_OTHERWISE", "<|eom|>", END),
    ],
)
def test_tool_calls_are_trained_and_results_are_not(name, after_call, end, tmp_path):
    pair = Pair(tmp_path, getattr(templates, name))
    tools = TOOLS if name == "WITH_TOOLS" else None
    assert pair.checked(CALLING * 2, tools) == [WRITTEN + after_call, "Yes" + end] * 2
    both = answer("Looking.", tool_calls=[WEATHER, call("echo", {"text": after_call})])
    [trained] = pair.checked([user("Rain?"), both], tools)
    echo = f'<call>{{"name": "echo", "arguments": {{"text": "{after_call}"}}}}</call>'
    assert trained == "Looking." + WRITTEN + echo + after_call
    assert pair.tokenizer.added[after_call] in pair.encoder.stop_ids


@pytest.mark.parametrize("content", ["", "wet", {"rain": "much"}, {"mm": 3}, [1]])
def test_a_result_of_any_type_reaches_the_template_as_written(content, tmp_path):
    as_json = "(m.content | tojson if m.role == 'tool' else m.content)"
    pair = Pair(tmp_path, templates.WITH_TOOLS.replace("m.content", as_json))
    messages = [*CALLING[:2], result(content), CALLING[3]]
    assert pair.checked(messages, TOOLS) == [WRITTEN + END, "Yes" + END]


def test_reasoning_that_the_template_does_not_know_is_written_in_think_tags(tmp_path):
    messages = [user("a"), answer("<yes>", reasoning_content="why"), user("b"), answer("c")]
    pair = Pair(tmp_path, templates.PLAIN)
    assert [pair.trained(example) for example in pair.examples(messages=messages)] == [
        ["<think>\nwhy\n</think>\n\n<yes>" + END],
        ["c" + END],
    ]


def test_answers_that_the_template_forgets_later_are_still_trained(tmp_path):
    pair = Pair(tmp_path, templates.PLAIN.replace("in messages", "in messages[-2:]"))
    trained = [pair.trained(example) for example in pair.examples(messages=TALK)]
    assert trained == [["yes" + END], ["yes, yes" + END]]


def test_json_text_is_parsed_once_and_nulls_are_empty(tmp_path):
    pair, arguments = Pair(tmp_path, templates.WITH_TOOLS), WEATHER["function"]["arguments"]
    expected = pair.reference(CALLING, tools=TOOLS)
    openai = [
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}], "tool_calls": None},
        answer(None, tool_calls=[call("weather", json.dumps(arguments))]),
        *CALLING[2:],
    ]
    turns = {
        "human": "Rain?",
        "function_call": json.dumps(WEATHER["function"]),
        "observation": "wet",
        "gpt": "Yes",
    }
    sharegpt = [{"from": speaker, "value": text} for speaker, text in turns.items()]
    for row in (
        {"messages": openai, "tools": [json.dumps(TOOLS[0])]},
        {"messages": json.dumps(openai), "tools": json.dumps(TOOLS)},
        {"conversations": sharegpt, "tools": json.dumps(TOOLS), "messages": None},
        {"messages": CALLING, "functions": [SCHEMA]},
        {"prompt": CALLING[:1], "completion": CALLING[1:], "tools": TOOLS},
    ):
        assert pair.example(**row).input_ids.tolist() == expected


def test_a_system_column_or_template_starts_a_conversation_that_has_none(tmp_path):
    pair = Pair(tmp_path, templates.PLAIN)
    expected = pair.reference(TALK)
    assert pair.example(messages=TALK[1:], system="Be brief").input_ids.tolist() == expected
    templated = Pair(tmp_path, system="Be {{ how }}")
    assert templated.example(messages=TALK[1:], how="brief").input_ids.tolist() == expected
    assert templated.example(messages=TALK, how="long").input_ids.tolist() == expected


def test_a_second_template_serves_conversations_with_tools(tmp_path):
    named = {"default": templates.TRIMMING, "tool_use": templates.WITH_TOOLS}
    pair = Pair(tmp_path, [{"name": name, "template": text} for name, text in named.items()])
    assert pair.checked(TALK) == ["yes" + END, "yes, yes" + END]
    assert pair.checked(CALLING, TOOLS) == [WRITTEN + END, "Yes" + END]


def test_one_bos_and_one_stop_token_when_the_text_has_them_too(tmp_path):
    pair = Pair(tmp_path, templates.TRIMMING)
    example = pair.example(prompt="<s>Hi", completion="Yo<|im_end|>\n")
    assert example.input_ids.tolist() == pair.reference([user("Hi"), answer("Yo")])
    assert example.input_ids.tolist().count(pair.tokenizer.bos_id) == 1


NAMES_ONLY = templates.WITH_TOOLS.replace("call.function | tojson", "call.function.name")
NO_SYSTEM = templates.PLAIN.replace("in messages", "in messages if m.role != 'system'")
NO_RESULTS = templates.WITH_TOOLS.replace("in messages", "in messages if m.role != 'tool'")


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (templates.PLAIN, CALLING, "does not render the tool call to weather"),
        (NAMES_ONLY, CALLING, "does not render the tool call to weather"),
        (NO_SYSTEM, TALK, "does not render message 1, whose role is system"),
        (NO_RESULTS, CALLING, "does not render message 3, whose role is tool"),
        (templates.REWRITING, TALK, "does not render message 1"),
        ("{{ raise_exception('No system role') }}", TALK, "rejects .* No system role"),
        ("{{ messages.__class__.__mro__ }}", TALK, "unsafe"),
        ("{{ messages[0].clear() }}", TALK, "unsafe"),
        (None, TALK, "needs a chat template"),
        (templates.PLAIN, TALK[:2], "no answer to train on"),
        (templates.PLAIN, [], "one or more messages"),
        (templates.PLAIN, "[{", "not valid JSON"),
        (templates.PLAIN, ["Hi"], "needs `role` and `content`"),
        (templates.PLAIN, [{"role": "user", "text": "Hi"}], "needs `role` and `content`"),
        (templates.PLAIN, [{"role": "asistant", "content": "Hi"}], "'asistant' is none of"),
        (templates.PLAIN, [user([{"type": "image_url"}])], "only text"),
        (templates.PLAIN, [answer("", tool_calls=[call("f", "{")])], "call to f is not valid"),
        (templates.PLAIN, [answer("", tool_calls=[call("f", '"{}"')])], "must be a JSON object"),
        (templates.PLAIN, [answer("", tool_calls=[{"id": "1"}])], "has no `name`"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_trained_stops_the_job_and_names_the_row(
    template, messages, message, tmp_path
):
    with pytest.raises(JobError, match=f"rows.jsonl, line 7: .*{message}"):
        Pair(tmp_path, template).example(messages=messages)


def test_an_ending_that_is_no_token_is_followed_by_the_stop_token(tmp_path, caplog):
    (tmp_path / "mine.jinja").write_text(templates.PLAIN.replace(END, "<|done|>"))
    pair = Pair(tmp_path / "model", templates.TRIMMING, chat_template=str(tmp_path / "mine.jinja"))
    assert pair.trained(pair.example(messages=TALK)) == ["yes<|done|>", "yes, yes<|done|></s>"]
    assert pair.encoder.stop_ids == [pair.theirs.eos_token_id]
    assert "'<|done|>', which is not a token" in caplog.text


@pytest.mark.parametrize("name", ["WITH_TOOLS", "BRACKETS"])
def test_the_work_of_rendering_grows_only_as_fast_as_the_conversation(name, tmp_path, monkeypatch):
    pair, render, sizes = Pair(tmp_path, getattr(templates, name)), ChatTemplate.render, []

    def counted(self, conversation, *prompt):
        sizes.append(len(conversation.messages))
        return render(self, conversation, *prompt)

    pair.example(messages=CALLING)
    monkeypatch.setattr(ChatTemplate, "render", counted)
    assert len(pair.checked(CALLING * 100)) == 200
    assert sum(sizes) < 8 * len(CALLING * 100)


def openai_form(row):
    roles = {"human": "user", "gpt": "assistant", "observation": "tool"}
    return [
        answer("", tool_calls=[call(**json.loads(turn["value"]))])
        if turn["from"] == "function_call"
        else {"role": roles[turn["from"]], "content": turn["value"]}
        for turn in row["conversations"]
    ]


def assert_samples_as_transformers(pair, samples, header, end, knows_tools):
    for name in ("sharegpt_plain.json", "sharegpt_tools.json"):
        for row in json.loads((samples / "data" / name).read_text()):
            messages, tools = openai_form(row), json.loads(row.get("tools", "[]"))
            tools = [{"type": "function", "function": schema} for schema in tools] or None
            if tools and not knows_tools:
                with pytest.raises(JobError, match=r"line 7: .*does not render the tool"):
                    pair.example(**row)
                continue
            example = pair.example(**row)
            assert example.input_ids.tolist() == pair.reference(messages, tools=tools)
            turns = pair.text(example).split(header)[1:]
            assert pair.trained(example) == [turn.partition(end)[0] + end for turn in turns]


@pytest.mark.parametrize("name", ["llama3", "llama3_1", "qwen2_5", "qwen3"])
def test_sharegpt_samples_under_the_real_templates(name, samples, tmp_path):
    template = (samples / "chat_templates" / f"{name}.jinja").read_text()
    header, end = HEADER, END
    if name.startswith("llama"):
        header, end = "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"
        load_tokenizer(str(made.tiktoken_file(tmp_path / "ranks"))).save(tmp_path, template)
    pair = Pair(tmp_path, template)
    assert_samples_as_transformers(pair, samples, header, end, knows_tools=name != "llama3")
    assert pair.encoder.stop_ids[0] == pair.theirs.convert_tokens_to_ids(end)


def test_sharegpt_samples_under_smollm2(samples):
    try:
        folder, _ = hub.model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", None, ["tokenizer*"])
    except JobError as error:
        pytest.skip(str(error))
    assert_samples_as_transformers(Pair(folder), samples, HEADER, END, knows_tools=False)
