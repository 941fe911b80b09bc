"""Pairs, KTO rows and labelled texts, from a job's files to its batches."""

import random

import numpy as np
import pytest

from tests.data.numbered import corpus_for, job_for, take, write_rows
from titanlite.data.task import with_objective
from titanlite.errors import JobError

BOS, EOS = 256, 257
STREAMED = {"streaming": True}


def pairs(count, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": f"q{n // 2}:",
            "chosen": f"{n}" + "a" * rng.randrange(9),
            "rejected": f"{n}" + "b" * rng.randrange(1, 9),
        }
        for n in range(count)
    ]


def expected_group(row):
    """For each answer: the tokens, their next-token labels, and their positions."""
    group = []
    for name in ("chosen", "rejected"):
        prompt, answer = [BOS, *row["prompt"].encode()], [*row[name].encode(), EOS]
        labels = [-100] * (len(prompt) - 1) + answer + [-100]
        group.append((prompt + answer, labels, list(range(len(labels)))))
    return group


def groups_of(batches):
    found = []
    for batch in batches:
        for n, numbers in enumerate(batch.groups):
            for group in range(numbers.max() + 1):
                examples = np.unique(batch.examples[n, numbers == group])
                arrays = batch.input_ids, batch.labels, batch.positions
                found.append(
                    [tuple(a[n, batch.examples[n] == e].tolist() for a in arrays) for e in examples]
                )
    return found


def test_every_epoch_holds_each_pair_once_and_whole(tmp_path):
    rows = pairs(60)
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", rows))
    steps = corpus.steps_for(4, 1)
    batches = take(corpus, 2 * steps, 4)
    first, second = groups_of(batches[:steps]), groups_of(batches[steps:])
    assert first != second
    assert sorted(first) == sorted(second) == sorted(map(expected_group, rows))


@pytest.mark.parametrize("data", [{}, STREAMED])
def test_a_mix_of_pairs_resumes_on_other_ranks_with_the_same_pairs(tmp_path, data):
    rows = [pairs(30, seed) for seed in (1, 2)]
    mix = [{"dataset": write_rows(tmp_path / f"{n}.jsonl", own)} for n, own in enumerate(rows)]
    corpus = corpus_for(data={"mix": mix, **data})
    unbroken = take(corpus, 12, 4)
    ranks = [take(corpus, 7, 4, rank, 2, unbroken[4].position) for rank in range(2)]
    resumed = groups_of(batch for step in zip(*ranks, strict=True) for batch in step)
    assert resumed == groups_of(unbroken[5:])
    assert all(group in map(expected_group, rows[0] + rows[1]) for group in resumed)


@pytest.mark.parametrize("data", [{}, STREAMED])
def test_a_holdout_takes_whole_pairs_and_all_pairs_of_a_prompt(tmp_path, data):
    rows = pairs(60)
    path = write_rows(tmp_path / "a.jsonl", rows)
    corpus = corpus_for(path, data=data, validation={"holdout": 0.3})
    held = groups_of(corpus.validation_batches(4, 0, 1))
    trained = groups_of(take(corpus, 30, 4))
    sides = [(expected_group(row) in held, expected_group(row) in trained) for row in rows]
    assert set(sides) == {(True, False), (False, True)}
    assert sides[::2] == sides[1::2]


@pytest.mark.parametrize(("name", "label"), [("classify", 1), ("reward", 0)])
def test_a_score_head_has_one_label_on_the_last_token_of_each_example(tmp_path, name, label):
    rows = [{"text": "xx", "label": "b"}, {"text": "y", "label": "a"}]
    if name == "reward":
        rows = [{"chosen": "xx", "rejected": "y", "margin": 1}]
    path = write_rows(tmp_path / "a.jsonl", rows)
    [batch] = take(corpus_for(path, objective={"name": name}, data={"shuffle": False}), 1, 1)
    stop = [EOS] * (name == "reward")
    first, second = [BOS, *b"xx", *stop], [BOS, *b"y", *stop]
    assert batch.input_ids[batch.examples >= 0].tolist() == first + second
    scored = np.flatnonzero(batch.labels[0] != -100)
    assert scored.tolist() == [len(first) - 1, len(first + second) - 1]
    assert batch.labels[0, scored].tolist() == [label, 0]
    assert batch.values[0, scored].tolist() == [1, 1 - label]


@pytest.mark.parametrize(
    ("name", "row", "length"),
    [
        ("dpo", {"prompt": "p" * 20, "chosen": "c" * 20, "rejected": "r"}, 42 + 23),
        ("kto", {"prompt": "p" * 20, "completion": "c" * 21, "label": True}, 43 + 22),
    ],
)
def test_a_long_group_is_named_with_the_seq_len_that_holds_it_or_is_cut(
    tmp_path, name, row, length
):
    path = write_rows(tmp_path / "a.jsonl", [row | {"prompt": "p"}, row])
    objective = {"name": name}
    with pytest.raises(JobError, match=rf"a.jsonl, line 2.*training.seq_len = {length} "):
        corpus_for(path, objective=objective)
    for corpus in (
        corpus_for(path, length, objective=objective),
        corpus_for(path, 50, objective=objective, data={"truncate": True}),
    ):
        groups = groups_of(take(corpus, 1, 2))
        assert [[max(labels) >= 0 for _, labels, _ in g] for g in groups] == [[True, True]] * 2
    assert "cut 1 row" in corpus.summary()["Data"]


def test_a_pair_whose_answers_would_be_cut_off_is_left_out_and_named(tmp_path):
    rows = [*pairs(2), {"prompt": "p" * 40, "chosen": "c", "rejected": "r"}]
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", rows), data={"truncate": True})
    assert sorted(groups_of(take(corpus, 1, 2))) == sorted(map(expected_group, rows[:2]))
    assert "a.jsonl, line 3" in corpus.summary()["Data"]


def test_a_changed_label_changes_the_fingerprint(tmp_path):
    def fingerprint(labels):
        rows = [{"text": f"t{n}", "label": label} for n, label in enumerate(labels)]
        path = write_rows(tmp_path / f"{labels}.jsonl", rows)
        return corpus_for(path, objective={"name": "classify"}).fingerprint

    assert fingerprint("aab") != fingerprint("abb")


def test_the_rows_choose_the_objective_and_with_it_the_learning_rate(tmp_path):
    def decided(row, **sections):
        path = write_rows(tmp_path / "a.jsonl", [row])
        job = with_objective(job_for(path, model={"pretrained": "a/b"}, **sections))
        return job.objective.name, job.optimizer.lr

    assert decided({"text": "a", "label": 1, "rejected": None}) == ("next_token", 2e-5)
    name, rate = decided(pairs(1)[0])
    assert name == "dpo" and rate < 2e-5
    assert decided(pairs(1)[0], optimizer={"lr": 0.5}) == ("dpo", 0.5)
    with pytest.raises(JobError, match=r'a.jsonl, line 1: `label`.*"kto".*"classify"'):
        decided({"prompt": "a", "completion": "b", "label": False})
    with pytest.raises(JobError, match=r"objective.beta: the objective is next_token"):
        decided({"text": "a"}, objective={"beta": 0.2})


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([10, 9, -1, 9], ["-1", "9", "10"]),
        (["b", " a", "b"], ["a", "b"]),
        (["é", "e\u0301", "a"], ["a", "é"]),
    ],
)
def test_classes_are_sorted_and_numbers_by_their_value(tmp_path, labels, classes):
    path = write_rows(tmp_path / "a.jsonl", [{"body": "t", "kind": label} for label in labels])
    job = job_for(path, data={"text": "{{ body }}", "label": "{{ kind }}"})
    assert with_objective(job).objective.arguments == {"labels": classes}


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["a", "a"], r"a single class, 'a' \(first: .*a.jsonl, line 1"),
        (["Good", "bad", "good"], r"line 3 has the label 'good', and .*line 1 has 'Good'"),
        (["good.", "bad", "good"], "spell them the same"),
        (range(100), "look like ids"),
    ],
)
def test_labels_that_make_no_classifier_stop_the_job(tmp_path, labels, words):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "t", "label": label} for label in labels])
    with pytest.raises(JobError, match=words):
        corpus_for(path, objective={"name": "classify"})


def test_a_validation_label_that_training_never_saw_is_named(tmp_path):
    train, held = (
        write_rows(tmp_path / f"{labels}.jsonl", [{"text": "t", "label": n} for n in labels])
        for labels in ("ab", "ac")
    )
    with pytest.raises(JobError, match=r"ac.jsonl, line 2: the label 'c'"):
        corpus_for(train, objective={"name": "classify"}, validation={"dataset": held})


@pytest.mark.parametrize("row", [{"completion": "a"}, {"chosen": "a", "rejected": "b"}])
def test_a_set_whose_prompts_are_all_empty_stops_the_job(tmp_path, row):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    data = {"chat_template": str(template)}
    rows = [row | {"prompt": ""}, row | {"prompt": " "}]
    with pytest.raises(JobError, match="has an empty prompt"):
        corpus_for(write_rows(tmp_path / "a.jsonl", rows), data=data)
    corpus_for(write_rows(tmp_path / "b.jsonl", [*rows, row | {"prompt": "q"}]), data=data)


def test_no_example_goes_past_the_models_last_position(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "p", "completion": "c" * 70}])
    with pytest.raises(JobError, match=r"line 1. It has 73 tokens, .* only 64 positions"):
        corpus_for(path, positions=64)
    with pytest.raises(JobError, match="Set it to 32 or less"):
        corpus_for(path, positions=32)
    path = write_rows(tmp_path / "b.jsonl", [{"text": "t" * 40, "label": n} for n in range(2)])
    corpus = corpus_for(path, positions=32, objective={"name": "classify"}, data={"truncate": True})
    [batch] = take(corpus, 1, 1)
    assert batch.positions[batch.labels != -100].tolist() == [31, 31]
