"""The columns and message keys of TRL, LLaMA-Factory, ms-swift, axolotl and OpenAI."""

import contextlib
import json
import random

import numpy as np
import pytest
import tomli

from tests.data.examples import chat_templates as templates
from tests.data.examples.chat_templates import answer, call, result, system, user
from tests.data.examples.encoding import Pair
from titanlite.data.examples.tally import RowTally
from titanlite.data.reading.rows import Row
from titanlite.errors import JobError

END = "<|im_end|>"
TALK = [user("Capital?"), answer("Bergen."), user("Sure?"), answer("Oslo.")]
BOLT, NUT = ({"name": "stock", "arguments": {"part": part}} for part in ("bolt", "nut"))
SCHEMA = {"name": "stock", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("tokenizer"), templates.WITH_TOOLS)


def tally_of(pair, *rows):
    tally = RowTally()
    pair.encoder.encode([Row(row, f"line {n}") for n, row in enumerate(rows, 1)], tally)
    return tally


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Sure?", "output": "Oslo.", "history": [["Capital?", "Bergen."]]},
        {"query": "Sure?", "response": "Oslo.", "history": "[['Capital?', 'Bergen.']]"},
        {"question": "Sure?", "answer": "Oslo.", "history": TALK[:2], "id": 4},
        {"Prompt": "Sure?", " Completion": "Oslo.", "History": '[["Capital?", "Bergen."]]'},
        {
            "conversation": [
                {"human": q["content"], "gpt": a["content"]} for q, a in (TALK[:2], TALK[2:])
            ]
        },
        {"Messages": repr(TALK)},
        {"messages": str(np.array(TALK, dtype=object))},
        {"prompt": repr(TALK[:1]), "completion": json.dumps(TALK[1:])},
        {"messages": TALK, "prompt": None, "completion": None, "images": [], "label": None},
    ],
)
def test_every_spelling_of_a_conversation_trains_the_same_tokens(row, pair):
    example = pair.example(**row)
    assert example.input_ids.tolist() == pair.reference(TALK)
    assert pair.trained(example) == ["Bergen." + END, "Oslo." + END]


@pytest.mark.parametrize("text", ['[{"role": "CEO", "content": "Ada"}]', json.dumps(TALK), "[{x"])
def test_an_answer_that_only_resembles_messages_stays_text(text, pair):
    assert pair.trained(pair.example(prompt="Write JSON", completion=text)) == [text + END]


def test_python_text_is_read_but_never_run(pair, tmp_path):
    text = f"[{{'role': 'user', 'content': open({str(tmp_path / 'made')!r}, 'w')}}]"
    with pytest.raises(JobError, match="line 7: the conversation is not valid JSON"):
        pair.example(messages=text)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "key", [{"loss": False}, {"loss_scale": 0.0}, {"weight": 0}, {"train": False}, {"training": 0}]
)
def test_an_answer_can_be_left_untrained(key, pair):
    assert pair.checked([TALK[0], TALK[1] | key, *TALK[2:]]) == ["Oslo." + END]


def test_answers_inside_a_prompt_are_not_trained(pair):
    for completion in (TALK[3:], "Oslo."):
        example = pair.example(prompt=TALK[:3], completion=completion, system_prompt="Be right")
        assert example.input_ids.tolist() == pair.reference([system("Be right"), *TALK])
        assert pair.trained(example) == ["Oslo." + END]


@pytest.mark.parametrize(
    "message",
    [
        answer(
            [{"type": "text", "text": "Hm.", "train": False}, {"type": "text", "text": " Oslo."}]
        ),
        answer([{"text": "Hm.", "weight": 0}, {"text": " Oslo.", "weight": 1}]),
        answer(["Hm.", " Oslo."], loss=[False, True]),
        answer("Hm. Oslo.", train_detail=[{"begin_offset": 3, "end_offset": 8, "train": True}]),
    ],
)
def test_a_part_of_an_answer_can_be_left_untrained(message, pair):
    example = pair.example(messages=[TALK[0], message])
    assert example.input_ids.tolist() == pair.reference([TALK[0], answer("Hm. Oslo.")])
    assert pair.trained(example) == [" Oslo." + END]


def test_a_users_message_is_trained_where_axolotls_key_asks_for_it(pair):
    messages = [TALK[0] | {"weight": 1}, TALK[1], TALK[2] | {"train": True}, TALK[3]]
    assert pair.checked(messages) == ["Bergen." + END, "Sure?" + END, "Oslo." + END]


def test_every_spelling_of_parallel_calls_is_one_turn(pair):
    both = answer("Looking.", tool_calls=[call(**BOLT), call(**NUT)])
    messages = [user("Stock?"), both, result("40"), result("7"), answer("Enough.")]
    swift = [
        answer("Looking."),
        *({"role": "tool_call", "content": json.dumps(one)} for one in (BOLT, NUT)),
        *({"role": "tool_response", "content": count} for count in ("40", "7")),
    ]
    uses = [{"type": "tool_use", "name": "stock", "input": one["arguments"]} for one in (BOLT, NUT)]
    anthropic = [
        answer([{"type": "text", "text": "Looking."}, *uses]),
        user([{"type": "tool_result", "content": count} for count in ("40", "7")]),
    ]
    for middle, tools in (
        (swift, [SCHEMA]),
        (swift, [{"type": "function", **SCHEMA}]),
        (anthropic, [{"name": "stock", "input_schema": SCHEMA["parameters"]}]),
    ):
        example = pair.example(messages=[messages[0], *middle, messages[-1]], tools=tools)
        assert example.input_ids.tolist() == pair.reference(messages, tools=TOOLS)
        assert len(pair.trained(example)) == 2


def test_a_call_may_follow_reasoning_and_an_answer_may_be_a_refusal(pair):
    text = f"<think>Count.</think><tool_call>{json.dumps(BOLT)}</tool_call>"
    example = pair.example(messages=[user("?"), {"from": "function_call", "value": text}])
    assert pair.trained(example) == [f"<think>Count.</think><call>{json.dumps(BOLT)}</call>{END}"]
    for refusal in (answer(None, refusal="No."), answer([{"type": "refusal", "refusal": "No."}])):
        assert pair.trained(pair.example(messages=[user("?"), refusal])) == ["No." + END]


def test_tools_apply_to_an_instruction_too(pair):
    example = pair.example(instruction="Capital?", output="Bergen.", tools=json.dumps([SCHEMA]))
    assert example.input_ids.tolist() == pair.reference(TALK[:2], tools=TOOLS)


def test_a_rows_template_variables_override_the_jobs(tmp_path):
    pair = Pair(tmp_path, templates.THINKING, chat_template_kwargs={"enable_thinking": True})
    row = {"messages": TALK[:2], "chat_template_kwargs": {"enable_thinking": False}}
    assert pair.trained(pair.example(**row)) == ["Bergen." + END]
    expected = pair.reference([user("Hi")], add_generation_prompt=True, enable_thinking=False)
    assert pair.encoder.encode_prompt("Hi", like=Row(row, "")) == expected
    row["chat_template_kwargs"] = {"enable_thinking": None}
    assert pair.trained(pair.example(**row)) == ["<think></think>Bergen." + END]


def test_a_prompt_gets_the_system_message_and_tools_of_a_training_row(pair):
    row = Row({"messages": [system("Be right"), *TALK], "tools": TOOLS}, "")
    asked = [system("Be right"), user("Hi")]
    assert pair.encoder.system_prompt(row) == "Be right"
    expected = pair.reference(asked, tools=TOOLS, add_generation_prompt=True)
    assert pair.encoder.encode_prompt("Hi", like=row) == expected


def test_segments_are_tokenized_one_by_one_with_nothing_added(pair):
    texts = ["<s>state", "ment", " ends</s>"]
    segments = [{"label": text == "ment", "text": text} for text in texts]
    example = pair.example(segments=segments)
    pieces = pair.theirs(texts, add_special_tokens=False).input_ids
    assert example.input_ids.tolist() == [token for piece in pieces for token in piece]
    assert pair.trained(example) == ["ment"]


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({"assistant_masks": [0, 0, 1, 1]}, [[-100, -100, 7, 8]]),
        ({"assistant_masks": [0, 1, 0, 1], "completion_mask": [0, 0, 1, 1]}, [[-100] * 3 + [8]]),
        ({"labels": [5, -100, 7, 8], "loss_scale": [1.0, 1.0, 0.0, 1.0]}, [[5, -100, -100, 8]]),
        ({"seq_lengths": [3, 1]}, [[5, 6, 7], [8]]),
        ({"position_ids": [0, 1, 0, 1]}, [[5, 6], [7, 8]]),
        ({"attention_mask": [1, 2, 2, 0]}, [[5], [6, 7]]),
    ],
)
def test_columns_beside_input_ids_choose_the_trained_tokens_and_the_examples(columns, labels, pair):
    examples = pair.examples(input_ids=[5, 6, 7, 8], **columns)
    assert [example.labels.tolist() for example in examples] == labels


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "`label` marks answers as liked"),
        ({"prompt": "a", "completion": "b", "label": "True"}, "`label` marks answers as liked"),
        ({"messages": TALK, "kto_tag": True}, "`kto_tag` marks"),
        ({"messages": TALK, "rejected_response": "c"}, "`rejected_response` holds a disliked"),
        ({"input": {}, "non_preferred_output": TALK[1:2]}, "`non_preferred_output` holds"),
        ({"prompt": "a", "completions": ["b"], "labels": [True]}, "rate the steps"),
        ({"messages": TALK, "images": ["a.png"]}, "has `images`, and only text"),
        ({"messages": [TALK[0], answer("b", audio={"id": "1"})]}, "holds `audio`"),
        ({"messages": [TALK[0], answer("b", loss_scale=2.0)]}, "`loss_scale` = 2.0"),
        ({"messages": [TALK[0], answer("b", weight=0.5)]}, "`weight` = 0.5"),
        ({"input_ids": [5, 6], "loss_scale": [0.5, 1]}, "`loss_scale` must hold only 0 and 1"),
        ({"input_ids": [5, 6], "seq_lengths": [3]}, "`seq_lengths` must add up"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "`history` must be a list of"),
        ({"question": "a", "context": "b", "answer": "c"}, "of no shape"),
        ({"Prompt": "a", "PROMPT": "b", "completion": "c"}, "of no shape"),
    ],
)
def test_what_training_on_text_cannot_express_is_refused_by_name(row, message, pair):
    with pytest.raises(JobError, match=f"line 7: .*{message}"):
        pair.example(**row)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Capital?", "chosen": "Oslo.", "rejected": "Bergen."},
        {"chosen": [TALK[0], TALK[3]], "rejected": TALK[:2]},
    ],
)
def test_the_job_suggested_for_pairs_trains_the_chosen_answer(row, pair, tmp_path):
    with pytest.raises(JobError, match='= "dpo"') as caught:
        pair.example(**row)
    advised = Pair(tmp_path, **tomli.loads(str(caught.value).split("\n\n")[1])["data"])
    assert advised.shown(**row) == ["<s>Capital?⟦Oslo.</s>⟧"]


@pytest.mark.parametrize(
    "empty",
    [
        {"prompt": "a", "completion": None, "text": "a"},
        {"instruction": "a", "output": " \n"},
        {"messages": [user("a"), answer(""), *TALK]},
        {"messages": [user("a"), answer("b", weight=0)]},
    ],
)
def test_rows_without_an_answer_are_left_out_and_stop_the_job_above_a_tenth(empty, pair, tmp_path):
    assert pair.examples(**empty) == []
    assert "messages" in empty or Pair(tmp_path).examples(**empty) == []
    tally = tally_of(pair, *[{"messages": TALK}] * 9, empty)
    tally.check("rows")
    assert tally.summary().startswith("; left out 1 row with no answer (first: line 10)")
    with pytest.raises(JobError, match=r"1 of 9 rows of rows have no answer.*first is line 9"):
        tally_of(pair, *[{"messages": TALK}] * 8, empty).check("rows")


def test_the_summary_lists_the_fields_that_are_not_read(pair, tmp_path):
    messages = [user("a") | {"name": "Ada"}, answer("b", weight=1, rating=5)]
    row = {"messages": messages, "source": "web", "tools": TOOLS, "note": None}
    assert tally_of(pair, row).unread == ["assistant.rating", "source", "user.name"]
    named = Pair(tmp_path, templates.WITH_TOOLS.replace("{{ m.role }}", "{{ m.name or m.role }}"))
    assert tally_of(named, row).unread == ["assistant.rating", "source"]
    assert tally_of(Pair(tmp_path, text="{{ a }}"), {"a": "x", "b": "y"}).unread == ["b"]


def test_a_row_of_any_json_is_trained_or_refused_and_never_changed(pair):
    draw = random.Random(0)
    columns = "messages prompt completion instruction output history tools system chosen rejected"
    columns += " segments input_ids labels seq_lengths chat_template_kwargs text label"
    keys = "content value tool_calls function_call thinking weight loss train train_detail refusal"
    keys += " type text name arguments function label id human gpt"
    roles = ["system", "user", "assistant", "assistant", "tool", "tool_call"]
    leaves = [None, "", "a", "text", "tool_use", "tool_result", "[]", 0, 1, True, [1, 0], BOLT]

    def value(depth):
        kind = draw.randrange(4 if depth else 1)
        if kind == 1:
            return [value(depth - 1) for _ in range(draw.randrange(3))]
        if kind == 2:
            return {key: value(depth - 1) for key in draw.sample(keys.split(), 2)}
        return messages(depth - 1) if kind else draw.choice(leaves)

    def messages(depth):
        return [
            {"role": draw.choice(roles), "content": "b", draw.choice(keys.split()): value(depth)}
            for _ in range(draw.randint(1, 3))
        ]

    for _ in range(2000):
        row = draw.choice([{"messages": messages(2)}, {"prompt": "a", "completion": "b"}, {}])
        row |= {name: value(2) for name in draw.sample(columns.split(), draw.randrange(3))}
        before = json.dumps(row)
        with contextlib.suppress(JobError):
            for example in pair.examples(**row):
                assert len(example.input_ids) == len(example.labels)
        assert json.dumps(row) == before
