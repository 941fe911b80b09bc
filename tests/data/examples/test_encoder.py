import datetime
import pickle

import pytest
import tomli

from tests.data.examples import chat_templates as templates
from tests.data.examples.chat_templates import answer, system, user
from tests.data.examples.encoding import Pair
from tests.data.tokenizers import made
from titanlite.config.schema import DataFormat
from titanlite.data.examples.encoder import Encoder
from titanlite.data.reading.rows import Row
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.errors import JobError


def from_ids(vocab_size=10, train_on="answers", **values):
    encoder = Encoder(DataFormat(train_on=train_on), None, vocab_size)
    [example] = encoder.encode([Row(values, "ids.jsonl, line 2")])
    return example.input_ids.tolist(), example.labels.tolist(), example.splittable


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_document_is_trained_whole_and_ends_with_the_stop_token(adds_bos, tmp_path):
    pair = Pair(tmp_path, templates.PLAIN, adds_bos)
    example = pair.example(text=" Some text.\n", url="ignored")
    expected = [*pair.theirs(" Some text.\n").input_ids, pair.theirs.eos_token_id]
    assert example.input_ids.tolist() == example.labels.tolist() == expected
    assert example.splittable


@pytest.mark.parametrize("text", ["<s>Hi", "Hi</s>", "<s><s>Hi</s></s>", "<s>Hi</s>\n"])
def test_one_bos_and_one_stop_token_when_the_text_has_them(text, tmp_path):
    pair = Pair(tmp_path)
    assert pair.text(pair.example(text=text)) == "<s>Hi</s>"
    exchange = pair.example(prompt=text.partition("i")[0], completion=text.partition("H")[2])
    assert pair.text(exchange) == "<s>Hi</s>"


def test_without_chat_prompt_and_response_are_tokenized_as_one_text(tmp_path):
    format = {"prompt": "{{ q }} is a state", "response": "{{ a }}", "system": "Note. "}
    pair = Pair(tmp_path, templates.PLAIN, chat=False, **format)
    example = pair.example(q="This", a="ment of fact")
    assert (
        example.input_ids.tolist() == pair.theirs("Note. This is a statement of fact</s>").input_ids
    )
    assert pair.trained(example) == [" statement of fact</s>"]
    assert not example.splittable
    assert pair.encoder.stop_ids[0] == pair.theirs.eos_token_id == pair.theirs.pad_token_id


def test_exchanges_go_through_the_chat_template_where_there_is_one(tmp_path):
    pair = Pair(tmp_path, templates.PLAIN)
    expected = pair.reference([user("Add\n\n1 and 2"), answer("3")])
    for row in (
        {"prompt": "Add\n\n1 and 2", "completion": 3},
        {"prompt": "Add\n\n1 and 2", "completion": [answer("3")]},
        {"instruction": "Add", "input": "1 and 2", "output": "3", "text": "ready-made"},
        {"instruction": "Add", "context": "1 and 2", "response": "3"},
        {"instruction": "Add\n\n1 and 2", "context": None, "response": "3"},
    ):
        example = pair.example(**row)
        assert example.input_ids.tolist() == expected
        assert pair.trained(example) == ["3<|im_end|>"]


def test_an_instruction_without_chat_is_set_apart_from_its_answer(tmp_path):
    pair = Pair(tmp_path)
    example = pair.example(instruction="Add", input="1 and 2", output="3")
    assert (pair.text(example), pair.trained(example)) == ("<s>Add\n\n1 and 2\n\n3</s>", ["3</s>"])


def test_rows_of_different_shapes_keep_their_order_in_one_batch(tmp_path):
    pair = Pair(tmp_path, templates.PLAIN)
    rows = [{"text": "a"}, {"prompt": "b", "completion": "c"}, {"input_ids": [4]}, {"text": "d"}]
    together = pair.encoder.encode([Row(row, "") for row in rows])
    alone = [pair.example(**row) for row in rows]
    assert [one.labels.tolist() for one in together] == [one.labels.tolist() for one in alone]
    assert pair.encoder.encode([]) == []


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("{{ a }}\n", {"a": "007"}, "007\n"),
        ("{{ row['my column'] }}{{ row['items'] }}", {"my column": "x", "items": "y"}, "xy"),
        ("[{{ a }}|{{ a | trim }}|{{ b.c }}]", {"a": None, "b": {"c": None}}, "[||]"),
        ("{% if a %}has{% else %}none{% endif %}", {"a": None}, "none"),
        ("{{ a | default('absent') }}", {}, "absent"),
        ("{{ a }}", {"a": "{{ 7 * 7 }} {% raise %} <b>&"}, "{{ 7 * 7 }} {% raise %} <b>&"),
        ("{{ a }} {{ b }} {{ c }}", {"a": 0, "b": False, "c": ["é", None]}, '0 false ["é", null]'),
        ("{{ a }}", {"a": datetime.date(2024, 1, 2)}, "2024-01-02"),
        ("{{ ['no', 'yes'][label | int] }}", {"label": "1"}, "yes"),
    ],
)
def test_templates_write_cells_as_they_were_typed(template, row, expected):
    encoder = Encoder(DataFormat(text=template), load_tokenizer("bytes"), 258)
    [example] = encoder.encode([Row(row, "")])
    assert example.input_ids.tolist() == [256, *expected.encode(), 257]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ nme }}", "line 7: data.text fails: 'nme' is undefined.* 'name', 'my column'"),
        ("{% if nme %}x{% endif %}", "'nme' is undefined"),
        ("{{ row['nme'] }}", "nme.* 'name', 'my column'"),
        ("{{ row.values }}", "'name', 'my column'"),
        ("{{ name.__class__ }}", "unsafe"),
        ("{{ my column }}", r"data.text is not a valid Jinja template.*row\['my column'\]"),
    ],
)
def test_a_bad_template_is_an_error_that_lists_the_columns(template, message, tmp_path):
    with pytest.raises(JobError, match=message):
        Pair(tmp_path, text=template).example(name="a", **{"my column": "b"})


def test_an_unknown_shape_lists_the_columns_and_offers_a_section_that_works(tmp_path):
    row = {"question": "Why?", "the answer": "Because"}
    with pytest.raises(JobError, match="line 7: the columns 'question', 'the answer'") as caught:
        Pair(tmp_path).example(**row)
    pair = Pair(tmp_path, **tomli.loads(str(caught.value).split("\n\n")[1])["data"])
    assert pair.text(pair.example(**row)) == "<s>Why?Because</s>"


@pytest.mark.parametrize("columns", [["text"], ["prompt", "completion"], ["instruction", "output"]])
def test_whole_columns_in_one_row_are_not_trained_as_json(columns, tmp_path):
    with pytest.raises(JobError, match=rf"line 7: `{columns[0]}` holds .*not text"):
        Pair(tmp_path).example(**{column: ["one", "two"] for column in columns})


def test_half_a_character_names_its_row(tmp_path):
    rows = [Row({"text": "fine"}, "line 1"), Row({"text": "cut \ud83d"}, "line 2")]
    with pytest.raises(JobError, match=r"line 2: the text holds '\\ud83d'"):
        Pair(tmp_path).encoder.encode(rows)


def test_settings_that_cannot_apply_are_errors(tmp_path):
    with pytest.raises(JobError, match=r"data\.chat is on, but the tokenizer has no chat"):
        Pair(tmp_path, chat=True)
    with pytest.raises(JobError, match=r"line 7: data\.system is set"):
        Pair(tmp_path, system="Be brief").example(text="a")
    with pytest.raises(JobError, match="line 2: text needs a tokenizer"):
        from_ids(text="a")
    with pytest.raises(JobError, match="line 2: text needs a tokenizer"):
        from_ids(messages=[user("a"), answer("b")])


def test_a_switch_that_the_template_does_not_read_gets_a_notice(tmp_path, caplog):
    Pair(tmp_path, templates.THINKING, chat_template_kwargs={"enable_thinking": 0, "thinkng": 0})
    assert caplog.messages == [
        "data.chat_template_kwargs.thinkng has no effect: no chat template reads it."
    ]


def test_a_misspelt_switch_stops_the_job(tmp_path):
    with pytest.raises(JobError, match=r"enable_thinkng\. Did you mean enable_thinking"):
        Pair(tmp_path, templates.THINKING, chat_template_kwargs={"enable_thinkng": False})


def test_ids_are_taken_as_they_are():
    assert from_ids(input_ids=[1, 2, 9]) == ([1, 2, 9], [1, 2, 9], True)
    assert from_ids(input_ids="[1, 2]", labels=[1, -100]) == ([1, 2], [1, -100], False)
    assert from_ids(input_ids=[1, 2], labels=[-100, 2], train_on="all")[1] == [1, 2]
    assert from_ids(input_ids=[0, 1, 2], attention_mask=[0, 1, 1])[:2] == ([1, 2], [1, 2])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 10]}, "`input_ids` holds 10.*0 to 9"),
        ({"input_ids": [1, -100]}, "`input_ids` holds -100"),
        ({"input_ids": [2**32 + 1]}, "`input_ids` holds 4294967297"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "`labels` holds -1"),
        ({"input_ids": [1, 2], "labels": [1]}, "as long as"),
        *(({"input_ids": ids}, "whole numbers") for ids in ([], [1.5], [[1], [1, 2]], [None], 3)),
    ],
)
def test_bad_ids_name_their_row(row, message):
    with pytest.raises(JobError, match=f"ids.jsonl, line 2: .*{message}"):
        from_ids(**row)


@pytest.mark.parametrize("response", ["the end", "42", "(b)"])
@pytest.mark.parametrize("prompt", ["{{ q }}\nLabel: ", "{{ q }}\n\n", "{{ q }}\t", "{{ q }} ="])
@pytest.mark.parametrize("kind", ["plain", "sentencepiece", "TRIMMING", "BRACKETS", "THINKING"])
def test_a_prompt_is_what_training_puts_before_the_answer(kind, prompt, response, tmp_path):
    if kind == "sentencepiece":
        load_tokenizer(str(llama2_file(tmp_path.parent))).save(tmp_path)
    template = getattr(templates, kind, None)
    pair = Pair(tmp_path, template, system="Be brief.", prompt=prompt, response="{{ a }}")
    example = pair.example(q="Why", a=response)
    before = example.input_ids[: (example.labels != -100).argmax()].tolist()
    assert pair.encoder.encode_prompt(row={"q": "Why"}) == before
    assert pair.encoder.encode_prompt(prompt.replace("{{ q }}", "Why")) == before


def llama2_file(folder):
    file = folder / "llama2.model"
    return file if file.exists() else made.sentencepiece_file(file, like_llama=True)


def test_a_row_of_any_shape_can_be_asked_with_or_without_its_answer(tmp_path):
    pair = Pair(tmp_path, templates.PLAIN)
    expected = pair.reference([system("S"), user("Q")], add_generation_prompt=True)
    for row in (
        {"prompt": "Q"},
        {"prompt": [user("Q")]},
        {"instruction": "Q", "response": "A"},
        {"messages": [user("Q")]},
        {"messages": [user("Q"), answer("A")]},
    ):
        assert pair.encoder.encode_prompt(row={"system": "S", **row}) == expected
    assert pair.encoder.encode_prompt(row={"input_ids": [5, 6], "labels": [-100, 6]}) == [5]


def test_a_prompt_starts_a_document_where_training_is_on_documents(tmp_path):
    pair = Pair(tmp_path, templates.PLAIN)
    expected = pair.theirs("Once upon").input_ids
    assert pair.encoder.encode_prompt("Once upon", like=Row({"text": "a"}, "")) == expected
    assert pair.encoder.encode_prompt(row={"text": "Once upon"}) == expected
    assert Pair(tmp_path, text="{{ a }}").encoder.encode_prompt("Once upon") == expected


def test_a_system_message_that_needs_a_column_is_left_out_of_a_prompt(tmp_path, caplog):
    pair = Pair(tmp_path, templates.PLAIN, system="{{ s }}", prompt="{{ q }}", response="{{ a }}")
    expected = pair.reference([user("{{ q }}")], add_generation_prompt=True)
    assert pair.encoder.encode_prompt("{{ q }}") == expected
    assert "data.system needs a row's columns" in caplog.text


def test_the_fingerprint_changes_with_all_that_changes_tokens_and_nothing_else(tmp_path):
    def fingerprint(folder="a", template=templates.PLAIN, **settings):
        return Pair(tmp_path / folder, template, **settings).encoder.fingerprint

    changed = [
        fingerprint(),
        fingerprint("b", templates.TRIMMING),
        fingerprint("c", adds_bos=False),
        fingerprint(chat=False),
        fingerprint(text="{{ a }}"),
        fingerprint(system="S"),
        fingerprint(prompt="P", response="R"),
        fingerprint(prompt="P", response="R2"),
        fingerprint(train_on="all"),
        fingerprint(chat_template_kwargs={"enable_thinking": False}),
    ]
    assert len(set(changed)) == len(changed)
    assert fingerprint("elsewhere", shuffle=False, date="2001-02-03") == changed[0]


def test_an_encoder_can_be_sent_to_another_process(tmp_path):
    pair, row = Pair(tmp_path, templates.PLAIN), {"prompt": "a", "completion": "b"}
    expected = pair.example(**row).labels.tolist()
    [example] = pickle.loads(pickle.dumps(pair.encoder)).encode([Row(row, "")])
    assert example.labels.tolist() == expected
