"""Templates and rows that would take too much time or memory are refused."""

import pytest

from tests.data.examples import chat_templates as templates
from tests.data.examples.chat_templates import answer, user
from titanlite.config.schema import DataFormat
from titanlite.data.examples import sandbox, turns
from titanlite.data.examples.encoder import Encoder
from titanlite.data.reading.rows import Row
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.errors import JobError

LOOP = "{% for i in range(99999) %}BODY{% endfor %}"
GROW = "{% set ns = namespace(v=START) %}" + LOOP.replace("BODY", "{% set ns.v = STEP %}")
RUNAWAYS = [
    (LOOP.replace("BODY", LOOP), "runs for over"),
    (LOOP.replace("BODY", LOOP.replace(") %}", ") if not i + 1 %}")), "runs for over"),
    ("{% macro f(n) %}{{ n and f(n - 1) and f(n - 1) }}1{% endmacro %}{% set x = f(60) %}", "over"),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself"),
    ("{{ 'a' * 10**12 }}", "builds over"),
    ("{{ 9 ** (9 ** 99) }}", "number of over"),
    ("{{ 'a'.center(10**12) }}", "builds over"),
    ("{{ 'a' | center(999999999999) }}", "builds over"),
    ("{{ '%999999999999d' % 1 }}", "builds over"),
    ("{{ '{:>{}}'.format(1, 10**12) }}", "builds over"),
    ("{{ ('a' * 10**5).replace('a', 'b' * 10**5) }}", "builds over"),
    ("{{ range(99999) | join('b' * 10**5) }}", "builds over"),
    ("{% set a = 'a' * 10**5 %}" + LOOP.replace("BODY", "{{ a ~ i }}"), "builds over"),
    (
        "{% set a = 'a' * 10**5 %}" + LOOP.replace("99999", "99").replace("BODY", "{{ a }}"),
        "builds",
    ),
    (GROW.replace("START", "'a'").replace("STEP", "ns.v ~ ns.v"), "builds over"),
    (GROW.replace("START", "[1]").replace("STEP", "[ns.v, ns.v]"), "over"),
    ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nested too deeply"),
    ("{% for a in [1] %}" * 30 + "{% endfor %}" * 30, "nested too deeply"),
]


def encode(row, **format):
    return Encoder(DataFormat(**format), load_tokenizer("bytes"), 258).encode([Row(row, "line 3")])


@pytest.mark.parametrize(("source", "message"), RUNAWAYS, ids=range(len(RUNAWAYS)))
def test_a_runaway_template_is_refused_with_the_reason(source, message, tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 2**20)
    with pytest.raises(JobError, match=f"data.text .*{message}"):
        encode({}, text=source)
    (tmp_path / "chat.jinja").write_text(source + templates.PLAIN)
    with pytest.raises(JobError, match=f"chat template .*{message}"):
        encode({"prompt": "a", "completion": "b"}, chat_template=str(tmp_path / "chat.jinja"))


def test_ordinary_uses_of_the_checked_operations_work():
    source = (
        "{{ '-' * 3 }}{{ '%5d' % 2 ** 4 }}{{ '{:,}'.format(10 ** 9) }}{{ 'a'.center(9) }}"
        "{{ ', '.join(['b', 'c'] | map('upper')) }}{{ 'd e' | replace(' ', ' and ') | indent(8) }}"
        "{% for k, v in {'f': n}.items() %}{% set x, y = k, v %}{{ x ~ y | round(1) }}{% endfor %}"
    )
    [example] = encode({"n": 0.26}, text=source)
    assert (
        bytes(example.input_ids[1:-1].tolist()) == b"---   161,000,000,000    a    B, Cd and ef0.3"
    )


@pytest.mark.parametrize("text", ["[" * 10**5, "[{'a': " * 10**4, "[" * 200 + "]" * 200])
def test_deeply_nested_text_in_a_cell_names_its_row(text):
    with pytest.raises(JobError, match="line 3: the conversation is not valid JSON"):
        encode({"messages": text})


def test_a_conversation_that_is_rendered_for_each_answer_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "MAX_SEPARATE_ANSWERS", 8)
    (tmp_path / "chat.jinja").write_text(templates.THINKING)
    format = {"chat_template": str(tmp_path / "chat.jinja")}
    assert len(encode({"messages": [user("a"), answer("b")] * 9}, **format)) == 1
    reasoned = [user("a"), answer("b", thinking="c")]
    assert len(encode({"messages": reasoned * 8}, **format)) == 8
    with pytest.raises(JobError, match=r"line 3: .* 9 answers.*Split the conversation"):
        encode({"messages": reasoned * 9}, **format)
