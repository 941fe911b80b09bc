"""Rows are full and well mixed, and hold each example as it would stand alone."""

from collections import Counter

import numpy as np
import pytest

from tests.data.numbered import corpus_for, documents, exchanges, pieces, take, texts, write_rows
from titanlite.data.batch import IGNORE, PADDING
from titanlite.data.examples.encoder import Encoder
from titanlite.data.packing import pack_tightly
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.errors import JobError


def epoch(corpus, size=4):
    return take(corpus, corpus.steps_for(size, 1), size)


def alone(corpus):
    source, tokenizer = corpus.training[0].source, load_tokenizer("bytes")
    return Encoder(source.format, tokenizer, tokenizer.vocab_size).encode(list(source.rows()))


@pytest.mark.parametrize("seed", range(20))
def test_every_piece_is_placed_once_and_no_row_overflows(seed):
    rng = np.random.default_rng(seed)
    seq_len = int(rng.integers(2, 300))
    lengths = rng.integers(1, rng.integers(1, seq_len) + 2, rng.integers(1, 400))
    rows = pack_tightly(lengths, seq_len, rng)
    assert sorted(piece for row in rows for piece in row) == list(range(len(lengths)))
    assert all(0 < lengths[row].sum() <= seq_len for row in rows)


@pytest.mark.parametrize(
    ("low", "high", "seq_len"), [(20, 40, 2048), (20, 40, 128), (1, 2048, 2048), (300, 900, 2048)]
)
def test_rows_are_98_percent_full(low, high, seq_len):
    rng = np.random.default_rng(0)
    lengths = rng.integers(low, high, 5000)
    assert lengths.sum() / (len(pack_tightly(lengths, seq_len, rng)) * seq_len) >= 0.98


def test_dolly_fills_98_percent_in_rows_of_no_particular_order(samples):
    from tests.data.numbered import job_for
    from titanlite.data.corpus import open_corpus

    tokenizer = load_tokenizer(str(samples / "tokenizers" / "m.model"))
    job = job_for(samples / "data" / "dolly.jsonl", 2048, data={"truncate": True})
    batches = epoch(open_corpus(job, tokenizer, tokenizer.vocab_size), size=1)
    examples = np.concatenate([batch.examples for batch in batches])
    assert (examples != PADDING).mean() >= 0.98
    counts = examples.max(axis=1) + 1
    assert counts.sum() == 1487
    assert abs(np.corrcoef(counts, np.arange(len(counts)))[0, 1]) < 0.3


def test_a_packed_example_has_the_labels_and_positions_that_it_has_alone(tmp_path):
    rows = exchanges(range(1, 40)) + documents(30)
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", rows))
    expected = [
        (e.input_ids.tolist(), [*e.labels[1:].tolist(), IGNORE], list(range(len(e.labels))))
        for e in alone(corpus)
    ]
    assert sorted(pieces(epoch(corpus))) == sorted(expected)


def test_boundaries_and_padding_come_from_places_not_from_token_values(tmp_path):
    stop = load_tokenizer("bytes").eos_id
    rows = [{"input_ids": [5, stop, 0, stop]}, {"input_ids": [7, 0], "labels": [-100, 9]}]
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", rows), 9, data={"shuffle": False})
    (batch,) = epoch(corpus, size=2)
    assert batch.input_ids.tolist() == [[5, stop, 0, stop, 7, 0, 0, 0, 0], [0] * 9]
    assert batch.labels.tolist() == [[stop, 0, stop, IGNORE, 9] + [IGNORE] * 4, [IGNORE] * 9]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 0, 1, 0, 1, 2], list(range(9))]
    assert batch.examples.tolist() == [[0, 0, 0, 0, 1, 1] + [PADDING] * 3, [PADDING] * 9]


def test_without_isolation_positions_run_on_but_no_label_crosses(tmp_path):
    rows = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
    data = {"shuffle": False, "isolate_documents": False}
    (batch,) = epoch(corpus_for(write_rows(tmp_path / "a.jsonl", rows), 7, data=data), size=1)
    assert batch.positions.tolist() == [[0, 1, 2, 3, 4, 0, 1]]
    assert batch.labels.tolist() == [[2, 3, IGNORE, 5, IGNORE, IGNORE, IGNORE]]


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_long_document_continues_and_loses_no_label(tmp_path, shuffle):
    rows = [{"text": "".join(chr(97 + i * n % 26) for i in range(n))} for n in range(1, 70)]
    corpus = corpus_for(write_rows(tmp_path / "a.jsonl", rows), 16, data={"shuffle": shuffle})
    expected = Counter(
        pair for e in alone(corpus) for pair in zip(e.input_ids, e.input_ids[1:], strict=False)
    )
    trained = Counter(
        (token, label)
        for ids, labels, _ in pieces(epoch(corpus))
        for token, label in zip(ids, labels, strict=True)
        if label != IGNORE
    )
    assert trained == expected


def test_long_conversations_stop_the_job_with_their_count_and_the_length_that_holds_them(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", exchanges([5, 100, 70, 5]))
    longest = len(alone(corpus_for(path, 200))[1].input_ids)
    message = f"2 of the 4 .* line 2. Set training.seq_len = {longest} .*data.truncate"
    with pytest.raises(JobError, match=message):
        corpus_for(path)
    assert len(texts(epoch(corpus_for(path, longest)))) == 4


def test_truncated_conversations_are_cut_with_no_stop_token_and_counted(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", exchanges([5, 100, 70]))
    corpus = corpus_for(path, data={"truncate": True})
    found = sorted(pieces(epoch(corpus)))
    for (ids, labels, _), example in zip(found, alone(corpus), strict=True):
        assert ids == example.input_ids[:64].tolist()
        assert labels == [*example.labels[1:64].tolist(), IGNORE]
    tokens = sum(len(ids) for ids, _, _ in found)
    trained = sum(label != IGNORE for _, labels, _ in found for label in labels)
    assert f"3 examples, {tokens} tokens ({trained} trained)" in corpus.summary()["Data"]
    assert "2 cut to 64 tokens" in corpus.summary()["Data"]


def test_a_cut_that_leaves_nothing_to_train_is_an_error(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "q" * 100, "completion": "a"}])
    with pytest.raises(JobError, match=r"no token to train on within training.seq_len = 64"):
        corpus_for(path, data={"truncate": True})
