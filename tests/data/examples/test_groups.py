"""Pairs, KTO rows and labelled texts, against the tokens that Transformers gives."""

import json

import pytest
from transformers import AutoTokenizer

from tests.data.examples.chat_templates import HEADER, WITH_TOOLS, answer, system, user
from tests.data.tokenizers import made
from titanlite.config.schema import DataFormat
from titanlite.data.examples.groups import GroupEncoder
from titanlite.data.examples.tally import RowTally
from titanlite.data.examples.task import Task
from titanlite.data.reading.rows import Row
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.errors import JobError

DPO, REWARD = Task("pairs", "dpo", (), 512), Task("pairs", "reward", (), 512)
KTO, CLASSIFY = Task("verdicts", "kto", (), 512), Task("classes", "classify", ("0", "1"), 512)
ASK, GOOD, BAD = user("Capital?"), answer("Oslo."), answer("Bergen.")
PAIR = {"prompt": "Capital?", "chosen": "Oslo.", "rejected": "Bergen."}
TOOLS = [{"type": "function", "function": {"name": "find"}}]


class Encoding:
    def __init__(self, folder):
        made.json_folder(folder, True, chat_template=WITH_TOOLS)
        self.ours, self.theirs = load_tokenizer(str(folder)), AutoTokenizer.from_pretrained(folder)

    def encoder(self, task, **format):
        return GroupEncoder(DataFormat(**format), self.ours, self.ours.vocab_size, task)

    def groups(self, task, *rows, tally=None, **format):
        numbered = [Row(row, f"rows.jsonl, line {n}") for n, row in enumerate(rows, 1)]
        return self.encoder(task, **format).encode(numbered, tally)

    def split(self, example):
        """The text of an example's untrained start, and of its trained tokens."""
        trained = example.labels != -100
        start = example.input_ids[: trained.argmax()]
        return self.theirs.decode(start), self.theirs.decode(example.input_ids[trained])

    def chat(self, messages, **options):
        return self.theirs.apply_chat_template(messages, return_dict=False, **options)

    def check_pair(self, group, prompt, **options):
        for example, last in zip(group.members(), (GOOD, BAD), strict=True):
            assert example.input_ids.tolist() == self.chat([*prompt, last], **options)
            assert self.split(example)[1] == last["content"] + "<|im_end|>"


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    return Encoding(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        {"Prompt": "Capital?", "Chosen ": "Oslo.", "REJECTED": "Bergen."},
        {"question": "Capital?", "system": "", "chosen": "Oslo.", "rejected": "Bergen."},
        {"instruction": "Capital?", "input": "", "chosen": "Oslo.", "rejected": "Bergen."},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": json.dumps([ASK]), "chosen": str([GOOD]), "rejected": str(BAD)},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        PAIR | {"chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {"prompt": [ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {
            "conversations": [{"from": "human", "value": "Capital?"}],
            "chosen": {"from": "gpt", "value": "Oslo."},
            "rejected": {"from": "gpt", "value": "Bergen."},
        },
        {"messages": [ASK, GOOD], "rejected_response": "Bergen."},
        {"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
        {"messages": [ASK, GOOD], "chosen": "Oslo.", "rejected": "Bergen."},
        {"query": "Capital?", "response": "Oslo.", "rejected_response": "Bergen."},
        {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_each_trainers_pairs_give_the_same_tokens(encoding, row):
    [group] = encoding.groups(DPO, row)
    encoding.check_pair(group, [ASK])


@pytest.mark.parametrize("implicit", [False, True])
def test_only_the_last_answer_is_trained_after_the_system_message_history_and_tools(
    encoding, implicit
):
    prompt = [system("Be brief."), user("Hi"), answer("Hello"), ASK]
    row = PAIR | {"system": "Be brief.", "history": [["Hi", "Hello"]]}
    if implicit:
        row = {"chosen": [*prompt, GOOD], "rejected": [*prompt, BAD]}
    [group] = encoding.groups(DPO, row | {"tools": json.dumps(TOOLS)})
    encoding.check_pair(group, prompt, tools=TOOLS)


@pytest.mark.parametrize(("prompt", "start"), [([system("S"), ASK], []), ([ASK], [system("S")])])
def test_a_prompt_that_the_answers_repeat_in_part_is_written_once(encoding, prompt, start):
    row = {"prompt": prompt, "chosen": [*start, ASK, GOOD], "rejected": [*start, ASK, BAD]}
    [group] = encoding.groups(DPO, row)
    encoding.check_pair(group, [system("S"), ASK])


def test_templates_make_a_pair_and_give_its_prompt_without_the_answers(encoding):
    format = {"prompt": "{{ q }}?", "chosen": "{{ a }}", "rejected": "{{ b }}", "system": "S"}
    [group] = encoding.groups(DPO, {"q": "Capital", "a": "Oslo.", "b": "Bergen."}, **format)
    encoding.check_pair(group, [system("S"), ASK])
    expected = encoding.chat([system("S"), ASK], add_generation_prompt=True)
    assert encoding.encoder(DPO, **format).encode_prompt(row={"q": "Capital"}) == expected


def test_whole_texts_are_split_before_the_first_word_that_differs_and_get_no_template(encoding):
    [group] = encoding.groups(DPO, {"chosen": "Q: Hi\nA: Sure", "rejected": "Q: Hi\nA: Sorry"})
    assert [encoding.split(example) for example in group.members()] == [
        ("<s>Q: Hi\nA:", " Sure</s>"),
        ("<s>Q: Hi\nA:", " Sorry</s>"),
    ]


def test_a_reward_model_reads_the_whole_conversation_and_the_margin(encoding):
    [group] = encoding.groups(REWARD, PAIR | {"margin": "1.5"})
    ids = [example.input_ids.tolist() for example in group.members()]
    assert ids == [encoding.chat([ASK, GOOD]), encoding.chat([ASK, BAD])]
    assert group.group.value == 1.5
    row = {"prompt": "Capital?", "completion": "Oslo."}
    assert encoding.encoder(REWARD).encode_scored(row=row) == ids[0]


def test_a_kto_row_is_followed_by_its_prompt_with_the_answer_to_another_prompt(encoding):
    rows = [
        {"prompt": "Capital?", "completion": "Oslo.", "label": True},
        {"messages": [ASK, BAD], "kto_tag": "FALSE"},
        {"instruction": "Sum?", "output": "Four.", "kto_tag": 1},
    ]
    groups = encoding.groups(KTO, *rows)
    assert [group.group.value for group in groups] == [1, 0, 1]
    asked = "<|im_start|>user\n{}<|im_end|>\n" + HEADER
    assert [[encoding.split(example) for example in group.members()] for group in groups] == [
        [(asked.format(prompt), text + "<|im_end|>") for text in answers]
        for prompt, *answers in [
            ("Capital?", "Oslo.", "Four."),
            ("Capital?", "Bergen.", "Four."),
            ("Sum?", "Four.", "Bergen."),
        ]
    ]


def test_a_classifier_reads_the_tokens_of_transformers_tokenizer(encoding):
    rows = [{"text": "A fine day. ", "label": label} for label in (1, "1.0", " 0")]
    groups = encoding.groups(CLASSIFY, *rows)
    expected = encoding.theirs("A fine day. ")["input_ids"]
    assert [(g.input_ids.tolist(), g.group.value) for g in groups] == [
        (expected, value) for value in (1, 1, 0)
    ]
    assert encoding.encoder(CLASSIFY).encode_scored(row={"text": "A fine day. "}) == expected


@pytest.mark.parametrize(
    ("task", "row", "reason"),
    [
        (DPO, PAIR | {"rejected": "Oslo."}, "identical"),
        (DPO, PAIR | {"rejected": "Oslo.<|im_end|>"}, "identical"),
        (DPO, {"chosen": "Q: A", "rejected": "Q: A"}, "identical"),
        (DPO, {"chosen": [ASK, GOOD], "rejected": [ASK, GOOD]}, "identical"),
        (DPO, PAIR | {"chosen": " "}, "the chosen answer is empty"),
        (REWARD, PAIR | {"rejected": None}, "the rejected answer is empty"),
        (DPO, {"chosen": [ASK, GOOD], "rejected": [ASK, answer("")]}, "rejected answer is empty"),
        (KTO, {"prompt": "a", "completion": "", "label": True}, "the answer is empty"),
        (CLASSIFY, {"text": "a", "label": None}, "the label is empty"),
        (CLASSIFY, {"text": " ", "label": 1}, "the text is empty"),
    ],
)
def test_a_row_that_teaches_nothing_is_named_and_stops_the_job_unless_it_is_rare(
    encoding, task, row, reason
):
    tally = RowTally()
    assert encoding.groups(task, row, tally=tally) == []
    with pytest.raises(JobError, match=f"rows.jsonl, line 1: .*{reason}"):
        tally.check("rows.jsonl")
    tally.add(RowTally(rows=99))
    tally.check("rows.jsonl")
    assert "left out 1 row (first: rows.jsonl, line 1: " in tally.summary()


@pytest.mark.parametrize(
    ("task", "row", "words"),
    [
        (DPO, {"prompt": "a", "completion": "b"}, "no rejected"),
        (DPO, {"chosen": "Oslo.", "rejected": "Bergen."}, "no prompt"),
        (DPO, {"chosen": [ASK, GOOD], "rejected": [user("Sum?"), BAD]}, "differ at message 1"),
        (DPO, {"question": "a", "context": "b", "chosen": "c", "rejected": "d"}, "data.prompt"),
        (DPO, PAIR | {"images": ["a.png"]}, "only text"),
        (REWARD, PAIR | {"margin": "wide"}, "must be a number"),
        (KTO, {"prompt": "a", "completion": "b", "label": 4}, "true or false"),
        (KTO, {"prompt": "a", "completion": "b"}, "no label"),
        (CLASSIFY, {"text": "a", "label": 2}, "'2' is not one of the classes"),
        (CLASSIFY, {"text": "a", "label": [0, 1]}, "is a list"),
        (CLASSIFY, {"text": "a", "text_pair": "b", "label": 0}, "two texts"),
        (CLASSIFY, {"review": "a", "label": 0}, "no column `text`"),
        (CLASSIFY._replace(positions=8), {"text": "a b " * 9, "label": 0}, "only 8 positions"),
        (DPO._replace(positions=8), PAIR, "only 8 positions"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(encoding, task, row, words):
    with pytest.raises(JobError, match=f"(?s)rows.jsonl, line 1: .*{words}"):
        encoding.groups(task, row)
