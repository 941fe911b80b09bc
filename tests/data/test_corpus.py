"""Epochs, ranks, resuming, mixes and validation."""

import os
import re
import threading
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from tests.data.numbered import (
    corpus_for,
    documents,
    exchanges,
    global_batches,
    job_for,
    take,
    texts,
    write_rows,
)
from titanlite.data import cached_set, streamed_set, tokens
from titanlite.data.estimate import estimate_data
from titanlite.data.mix import Mix
from titanlite.data.prefetch import prefetched
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.errors import JobError

STREAMED = {"streaming": True}


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    """So that a few hundred examples cross every kind of boundary."""
    monkeypatch.setattr(cached_set, "WINDOW_PIECES", 64)
    monkeypatch.setattr(tokens, "CHUNK_ROWS", 7)
    for name, value in {
        "WINDOW_TOKENS": 0,
        "WINDOW_SEQUENCES": 5,
        "LANE_BYTES": 1,
        "LANE_FILES": 2,
    }.items():
        monkeypatch.setattr(streamed_set, name, value)


def all_texts(rows):
    return sorted(row["text"] for row in rows)


@pytest.fixture(params=["cache", "mix", "stream", "lanes", "streamed mix"])
def open_kind(request, tmp_path):
    one = write_rows(tmp_path / "one.jsonl", documents(150, longest=90))
    for n in range(12):
        write_rows(tmp_path / "many" / f"{n}.jsonl", documents(15, name=f"file{n}-"))
    many = str(tmp_path / "many")
    mix = [{"dataset": one, "weight": 2.0}, {"dataset": many}]
    dataset, data = {
        "cache": (one, {}),
        "mix": (None, {"mix": mix}),
        "stream": (one, STREAMED),
        "lanes": (many, STREAMED),
        "streamed mix": (None, {"mix": [mix[0], mix[1] | STREAMED]}),
    }[request.param]
    return lambda: corpus_for(dataset, data=data)


@pytest.mark.parametrize("size", [8, 5])
def test_the_global_batch_is_the_same_for_any_number_of_ranks(open_kind, size):
    corpus = open_kind()
    expected = global_batches(corpus, 40, size)
    for ranks in (2, 3, 16):
        assert global_batches(corpus, 40, size, ranks) == expected


def test_a_resume_on_other_ranks_goes_on_as_the_unbroken_run(open_kind):
    unbroken = global_batches(open_kind(), 60, 8, ranks=2)
    for step in range(0, 55, 3):
        resumed = global_batches(open_kind(), 5, 8, ranks=3, position=unbroken[step][1])
        assert resumed == unbroken[step + 1 : step + 6]


def test_a_resume_at_step_one_million_packs_one_window(tmp_path, monkeypatch):
    rows = documents(500)
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", rows), data={"share_prefixes": False})
    epoch = 10**6 // corpus.steps_for(1, 1)
    packed, pack = [], corpus.training[0].pack
    monkeypatch.setattr(
        corpus.training[0], "pack", lambda *a, **k: packed.append(a[1]) or pack(*a, **k)
    )
    take(corpus, 1, 1, position={"epoch": epoch, "rows": 0})
    assert len(set(packed)) == 1
    batches = take(corpus, corpus.steps_for(1, 1), 1, position={"epoch": epoch, "rows": 0})
    assert sorted(texts(batches)) == all_texts(rows)


@pytest.mark.parametrize(("count", "seq_len", "size"), [(300, 64, 7), (20, 2048, 32), (65, 40, 1)])
def test_each_epoch_trains_every_example_once_in_a_new_order(tmp_path, count, seq_len, size):
    rows = documents(count)
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", rows), seq_len)
    steps = corpus.steps_for(size, 1)
    assert corpus.steps_for(size, 3) == 3 * steps
    batches = take(corpus, 3 * steps, size)
    epochs = [texts(batches[n * steps : (n + 1) * steps]) for n in range(3)]
    assert all(sorted(epoch) == all_texts(rows) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert all(texts([batch]) for batch in batches)


def test_a_sorted_or_periodic_file_is_mixed_from_the_first_batch(tmp_path):
    rows = [{"text": f"{n // 256} {n % 8} {n}"} for n in range(512)]
    first = texts(take(corpus_for(write_rows(tmp_path / "a.jsonl", rows)), 1, 8))
    assert {text[0] for text in first} == {"0", "1"}
    assert len({text[2] for text in first}) > 5


def test_the_seed_sets_the_order_and_shuffle_off_keeps_the_files(tmp_path):
    rows = documents(200)
    path = write_rows(tmp_path / "a.jsonl", rows)
    orders = [texts(take(corpus_for(path, debug={"seed": seed}), 3, 4)) for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    for data in ({}, STREAMED):
        found = texts(take(corpus_for(path, data={"shuffle": False, **data}), 60, 4))
        assert found[:400] == 2 * [row["text"] for row in rows]


def test_one_more_row_comes_from_exactly_one_set():
    rng = np.random.default_rng(0)
    for _ in range(20):
        weights = rng.random(rng.integers(1, 6)) ** 3
        mix = Mix(weights.tolist())
        seen = Counter(mix.part(row) for row in range(300))
        assert [seen[n] for n in range(len(weights))] == mix.counts(300)
        assert np.allclose(mix.counts(10**9), 10**9 * weights / weights.sum(), atol=5, rtol=0)


@pytest.mark.parametrize("data", [{}, STREAMED])
def test_a_weight_is_a_share_of_tokens(tmp_path, data):
    # Only one `b` fits in a sequence, so its sequences are about half empty.
    a = write_rows(tmp_path / "a.jsonl", [{"text": f"a{n:05}"} for n in range(400)])
    b = write_rows(tmp_path / "b.jsonl", [{"say": f"b{n:033}"} for n in range(30)])
    mix = [{"dataset": a, "weight": 3.0, **data}, {"dataset": b, "text": "{{ say }}"}]
    found = texts(take(corpus_for(data={"mix": mix}), 100, 4))
    counts = {name: sum(len(text) + 2 for text in found if text[0] == name) for name in "ab"}
    assert counts["a"] / counts["b"] == pytest.approx(3, rel=0.05)


def test_a_mix_repeats_its_small_set_and_its_epoch_ends_with_the_large_one(tmp_path):
    large, small = documents(300, name="large"), documents(20, name="small")
    mix = [{"dataset": write_rows(tmp_path / f"{len(r)}.jsonl", r)} for r in (large, small)]
    corpus = corpus_for(data={"mix": mix})
    steps = corpus.steps_for(4, 1)
    batches = take(corpus, 2 * steps, 4)
    for epoch in (batches[:steps], batches[steps:]):
        seen = Counter(texts(epoch))
        assert all(seen[row["text"]] == 1 for row in large)
        assert all(seen[row["text"]] > 5 for row in small)


def test_a_streams_lanes_cover_it_once_and_a_rank_opens_only_its_own(tmp_path):
    rows = [[{"text": f"{file:02} {n:050}"} for n in range(7)] for file in range(16)]
    for file, part in enumerate(rows):
        write_rows(tmp_path / f"{file}.jsonl", part)
    corpus = corpus_for(tmp_path, data=STREAMED)
    assert corpus.sequences_per_epoch is None
    by_rank = [take(corpus, 28, 4, rank, 4) for rank in range(4)]
    assert sorted(texts(b for batches in by_rank for b in batches)) == all_texts(
        r for p in rows for r in p
    )
    assert all(
        len([key for key in batches[0].position if "lane" in key]) == 1 for batches in by_rank
    )


def test_a_resumed_stream_reads_nothing_before_its_place(tmp_path):
    path = tmp_path / "a.jsonl"
    corpus = corpus_for(write_rows(path, documents(2000)), data=STREAMED)
    unbroken = global_batches(corpus, 60, 8)
    data, status = path.read_bytes(), path.stat()
    path.write_bytes(data[:500] + b"\xff" * 20_000 + data[20_500:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # So that the edit is not noticed.
    assert global_batches(corpus, 5, 8, position=unbroken[54][1]) == unbroken[55:]


@pytest.mark.parametrize("change", ["edited", "replaced", "removed"])
def test_a_stream_stops_when_its_file_changes(tmp_path, change):
    path = tmp_path / "a.jsonl"
    corpus = corpus_for(write_rows(path, documents(2000)), data=STREAMED)
    steps = corpus.steps(8, range(8), {}, store=False)
    for _ in range(10):
        next(steps)
    if change != "edited":
        path.unlink()
    if change != "removed":
        write_rows(path, documents(2000, name="new"))
    with pytest.raises(JobError, match=r"a\.jsonl was changed or removed"):
        for _ in range(10):
            next(steps)
    assert corpus.files_fingerprint  # The run can still save its step.


def test_a_resume_notices_an_edit_in_the_middle_of_a_stream(tmp_path):
    path = tmp_path / "a.jsonl"
    before = corpus_for(write_rows(path, documents(6000)), data=STREAMED)
    stored = before.fingerprint, before.files_fingerprint, 0.0
    path.touch()
    assert corpus_for(path, data=STREAMED).compare(*stored) == "same"
    path.write_text(path.read_text().replace("doc3000 ", "new3000 "))
    assert corpus_for(path, data=STREAMED).compare(*stored) == "other"


def test_other_tokens_from_the_same_files_are_accepted_only_from_an_earlier_release(tmp_path):
    path = tmp_path / "a.jsonl"
    corpus = corpus_for(write_rows(path, documents(20)))
    files, written = corpus.files_fingerprint, path.stat().st_mtime
    assert corpus.compare("other tokens", files, written) == "other"
    assert corpus.compare("other tokens", "1:" + files.split(":")[1], 0) == "read differently"
    assert corpus.compare("other tokens", None, written + 1) == "read differently"
    assert corpus.compare("other tokens", None, written - 1) == "other"
    assert corpus.compare(corpus.fingerprint, None, written - 1) == "same"
    assert corpus.nearest_position({"epoch": 1, "rows": 2}) == {"epoch": 1, "rows": 2}
    past_the_end = {"epoch": 1, "rows": corpus.sequences_per_epoch + 1}
    assert corpus.nearest_position(past_the_end) == {"epoch": 2, "rows": 0}


@pytest.mark.parametrize(
    ("lengths", "data", "span"),
    [
        ([40, 50], {}, 64),
        ([16, 16], {}, 16),
        ([16, 8, 24], {}, None),
        ([20, 20], {}, None),
        ([16, 8], {"isolate_documents": False}, 64),
        ([40, 50], STREAMED, None),
    ],
)
def test_batches_give_the_length_of_their_spans_if_all_are_alike(tmp_path, lengths, data, span):
    rows = [{"input_ids": [token] * length} for token, length in enumerate(lengths * 4)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    corpus = corpus_for(path, data=data, validation={"dataset": path})
    assert take(corpus, 1, 2)[0].span == next(corpus.validation_batches(2, 0, 1)).span == span


def test_a_stream_that_is_read_differently_resumes_at_the_start_of_its_window(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", documents(500))
    corpus = corpus_for(path, data={"shuffle": False, **STREAMED})
    position = take(corpus, 10, 4)[-1].position
    line = position["set 0, lane 0"]["place"][3]
    position["set 0, lane 0"]["place"][2] += 3  # Now inside a row.
    resumed = take(corpus, 1, 4, position=corpus.nearest_position(position))
    assert line and texts(resumed)[0].startswith(f"doc{line} ")


def test_the_added_tokens_of_inputs_and_of_labels_are_known(tmp_path):
    tokenizer = load_tokenizer("bytes")
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", documents(3)))
    assert set(corpus.added_input_ids) == {tokenizer.bos_id, tokenizer.eos_id}
    assert corpus.added_label_ids == [tokenizer.eos_id]


@pytest.mark.parametrize("truncate", [False, True])
def test_long_conversations_in_a_stream_are_counted_and_stop_nothing(tmp_path, caplog, truncate):
    path = write_rows(tmp_path / "a.jsonl", exchanges([5, 100] * 4))
    batches = take(corpus_for(path, data={"truncate": truncate, **STREAMED}), 6, 2)
    assert len(set(texts(batches))) == (8 if truncate else 4)
    assert "conversations longer than training.seq_len = 64" in caplog.text
    assert re.findall(r"(\d+) so far", caplog.text)[-1] == "4"  # Each once, in any pass.


def test_a_stream_in_which_nothing_fits_ends_with_a_message(tmp_path):
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", exchanges([100] * 30)), data=STREAMED)
    with pytest.raises(JobError, match="Every conversation"):
        take(corpus, 1, 1)


def test_prefetched_batches_are_the_same_and_closing_them_ends_their_threads(tmp_path):
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", documents(20)))
    before = set(threading.enumerate())
    with closing(corpus.batches(1, 0, 1, None)) as batches:
        assert texts(islice(batches, 9)) == texts(take(corpus, 9, 1))
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()


def test_an_error_in_the_background_comes_in_its_turn_with_its_own_message():
    def items():
        yield from (1, 2)
        raise JobError("A bad row.")

    batches = prefetched(items(), lambda: False)
    assert list(islice(batches, 2)) == [1, 2]
    with pytest.raises(JobError, match=r"^A bad row\.$"):
        next(batches)


@pytest.mark.parametrize("data", [{}, STREAMED])
def test_a_holdout_is_never_trained_on_nor_are_its_duplicates(tmp_path, data):
    rows = [row | {"id": f"{copy}-{n}"} for copy in "ab" for n, row in enumerate(documents(200))]
    corpus = corpus_for(
        write_rows(tmp_path / "a.jsonl", rows), data=data, validation={"holdout": 0.2}
    )
    held_out, trained = texts(corpus.validation_batches(4, 0, 1)), set(texts(take(corpus, 60, 4)))
    assert set(Counter(held_out).values()) == {2}
    assert 25 < len(set(held_out)) < 55
    assert sorted([*trained, *set(held_out)]) == all_texts(rows[:200])

    other = write_rows(tmp_path / "b.jsonl", rows[::-1])
    again = corpus_for(other, data=data, validation={"holdout": 0.2}, debug={"seed": 5})
    assert sorted(texts(again.validation_batches(4, 0, 1))) == sorted(held_out)


@pytest.mark.parametrize(
    "templates",
    [
        {"system": "Be brief. "},
        {"prompt": "Ignore the id. {{ prompt }}", "response": "{{ completion }}"},
    ],
)
def test_an_unread_column_never_splits_copies_of_a_row(tmp_path, templates):
    rows = [
        row | {"id": f"{copy}-{n}"}
        for copy in range(6)
        for n, row in enumerate(exchanges([3] * 60))
    ]
    corpus = corpus_for(
        write_rows(tmp_path / "a.jsonl", rows), data=templates, validation={"holdout": 0.2}
    )
    held_out = Counter(texts(corpus.validation_batches(4, 0, 1)))
    trained = Counter(texts(take(corpus, corpus.steps_for(4, 1), 4)))
    assert set(held_out.values()) == set(trained.values()) == {6}
    assert len(held_out) + len(trained) == len(held_out | trained) == 60


@pytest.mark.parametrize("streamed", [(False, False), (True, True), (False, True)])
def test_different_rows_that_give_the_same_example_do_not_leak(tmp_path, streamed):
    rows = documents(150)
    shouted = [{"loud": row["text"].upper()} for row in rows]
    mix = [
        {"dataset": write_rows(tmp_path / "a.jsonl", rows), "streaming": streamed[0]},
        {
            "dataset": write_rows(tmp_path / "b.jsonl", shouted),
            "streaming": streamed[1],
            "text": "{{ loud | lower }}",
        },
    ]
    corpus = corpus_for(data={"mix": mix}, validation={"holdout": 0.3})
    held_out, trained = (
        set(texts(corpus.validation_batches(4, 0, 1))),
        set(texts(take(corpus, 80, 4))),
    )
    assert held_out
    assert not held_out & trained
    assert sorted(held_out | trained) == all_texts(rows)


def test_validating_on_a_training_file_gets_a_warning(tmp_path, caplog):
    held, path = (write_rows(tmp_path / name, documents(9)) for name in ("a.jsonl", "b.jsonl"))
    corpus_for(path, validation={"dataset": held})
    assert not caplog.text
    corpus_for(held, validation={"dataset": held})
    assert f"{held} is both trained and validated on" in caplog.text


@pytest.mark.parametrize("data", [{}, STREAMED])
@pytest.mark.parametrize(
    ("share", "message"), [(1e-9, "holds out no row"), (1 - 1e-9, "to train on")]
)
def test_an_empty_side_of_a_holdout_is_an_error(tmp_path, data, share, message):
    with pytest.raises(JobError, match=message):
        corpus_for(
            write_rows(tmp_path / "a.jsonl", documents(5)), data=data, validation={"holdout": share}
        )


@pytest.mark.parametrize("data", [{}, STREAMED])
def test_ranks_share_the_validation_set_in_equally_many_batches(tmp_path, data):
    rows = documents(50, name="held")
    write_rows(tmp_path / "train.jsonl", documents(9))
    write_rows(tmp_path / "validation.jsonl", rows)
    corpus = corpus_for(tmp_path, data=data, validation={"split": "validation"})
    by_rank = [list(corpus.validation_batches(4, rank, 3)) for rank in range(3)]
    assert len({len(batches) for batches in by_rank}) == 1
    assert sorted(texts(batch for batches in by_rank for batch in batches)) == all_texts(rows)
    assert not corpus.has_answers


@pytest.mark.parametrize(("data", "steps", "count"), [({}, -1, 70), ({}, 3, 3), (STREAMED, -1, 50)])
def test_validation_takes_the_whole_set_or_its_steps_or_50_batches_of_a_stream(
    tmp_path, data, steps, count
):
    path = write_rows(tmp_path / "a.jsonl", exchanges([40] * 70))
    corpus = corpus_for(path, data=data, validation={"dataset": path, "steps": steps})
    assert len(list(corpus.validation_batches(1, 0, 1))) == count
    assert corpus.has_answers
    assert not list(corpus_for(path).validation_batches(1, 0, 1))


def test_the_estimate_comes_close_from_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("titanlite.data.estimate.SAMPLE_CHARACTERS", 50_000)
    monkeypatch.setattr(cached_set, "WINDOW_PIECES", 4096)
    path = write_rows(tmp_path / "a.jsonl", documents(2000, longest=400))
    tokenizer = load_tokenizer("bytes")
    estimate = estimate_data(job_for(path, 512), tokenizer, tokenizer.vocab_size).sequences
    assert estimate == pytest.approx(corpus_for(path, 512).sequences_per_epoch, rel=0.05)
    assert estimate_data(job_for("c4"), tokenizer, tokenizer.vocab_size).sequences is None


@pytest.mark.parametrize("data", [{}, STREAMED])
def test_a_held_out_conversation_is_not_trained_as_the_start_of_a_longer_one(tmp_path, data):
    def conversation(n, turns):
        words = [("user", "q"), ("assistant", "first"), ("user", "more"), ("assistant", "second")]
        return {"messages": [{"role": r, "content": f"{w}{n}."} for r, w in words[:turns]]}

    def answers(batches):
        labels = [i for batch in batches for i in batch.labels.flatten().tolist() if i >= 0]
        return re.findall(r"(?:first|second)\d+", load_tokenizer("bytes").decode(labels))

    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}|{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    rows = [conversation(n, turns) for n in range(60) for turns in (2, 4)]
    corpus = corpus_for(
        write_rows(tmp_path / "a.jsonl", rows),
        seq_len=128,
        data=data | {"chat_template": str(template)},
        validation={"holdout": 0.3},
    )
    scored = set(answers(corpus.validation_batches(4, 0, 1)))
    trained = set(answers(take(corpus, 60, 4)))
    short = {a for a in scored if "first" in a and a.replace("first", "second") not in scored}
    assert scored
    assert not (short if data else scored) & trained
    assert len(scored | trained) == 120
