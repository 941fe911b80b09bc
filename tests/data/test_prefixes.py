"""Random trees of examples: duplicates, prefixes of others, and labels inside shared starts."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from tests.kernels.test_attention import assert_matches_mask, flex
from tests.tiny import related_examples
from titanlite.data import prefixes
from titanlite.data.batch import IGNORE, PADDING, Batch
from titanlite.data.packing import PackedSequence
from titanlite.kernels.attention import PerExample


def batch_of(rows, seq_len, group_size=None):
    """The rows packed in order, `group_size` at a time."""
    sequences, size = [[]], group_size or 1
    for group in (rows[at : at + size] for at in range(0, len(rows), size)):
        if sum(len(row["input_ids"]) for row in sequences[-1] + group) > seq_len:
            sequences.append([])
        sequences[-1] += group
    arrays = [np.full((len(sequences), seq_len), fill) for fill in (0, IGNORE, 0, PADDING)]
    for n, sequence in enumerate(sequences):
        at = 0
        for number, row in enumerate(sequence):
            ids = row["input_ids"]
            values = ids, [*row["labels"][1:], IGNORE], range(len(ids)), number
            for array, value in zip(arrays, values, strict=True):
                array[n, at : at + len(ids)] = value
            at += len(ids)
        arrays[2][n, at:] = range(seq_len - at)
    return Batch(*arrays, groups=arrays[3] // size if group_size else None)


def visible(layout, window=None):
    index = np.arange(len(layout.ends))
    seen = (index <= index[:, None]) & (index[:, None] < layout.ends)
    return seen & (layout.positions[:, None] - layout.positions < (window or 10**9))


@pytest.mark.parametrize("seed", range(30))
def test_each_label_is_scored_once_after_exactly_the_tokens_of_its_own_example(seed):
    batch, capacity = batch_of(related_examples(20, 30, seed), 32), [32, 64, 1000][seed % 3]
    input_ids, positions = batch.input_ids.ravel(), batch.positions.ravel()

    layouts = prefixes.shared(batch, capacity)

    origins = np.concatenate([layout.origins for layout in layouts])
    assert sorted(origins) == list(np.flatnonzero(batch.labels != IGNORE))
    for layout in layouts:
        assert max(len(layout.input_ids), len(layout.scored)) <= capacity
        seen = visible(layout)
        for token, origin in zip(layout.scored, layout.origins, strict=True):
            context = input_ids[origin - positions[origin] : origin + 1]
            assert list(layout.input_ids[seen[token]]) == list(context)
            assert list(layout.positions[seen[token]]) == list(range(len(context)))


@pytest.mark.parametrize("seed", range(5))
def test_with_room_for_all_no_start_is_computed_twice(seed):
    rows = related_examples(20, 30, seed)
    starts = {tuple(r["input_ids"][: n + 1]) for r in rows for n in range(len(r["input_ids"]))}
    (layout,) = prefixes.shared(batch_of(rows, 32), 1000)
    assert len(layout.input_ids) == len(starts)


def test_a_trained_prefix_is_not_expected_to_save_a_gpu_any_micro_batch():
    ids, positions = np.array([1, 2, 3, 4, 1, 2, 3, 5]), np.tile(np.arange(4), 2)
    answers = np.where(positions == 2, 9, IGNORE)
    for labels, left in [(answers, 5 / 8), (np.where(positions < 3, 9, IGNORE), 6 / 8)]:
        sequence = PackedSequence(ids, labels, positions, np.repeat([0, 1], 4))
        sharing = prefixes.estimate_sharing([sequence], isolated=True)
        assert (sharing.distinct, sharing.with_fixed_shapes) == (5 / 8, left)


def test_examples_with_only_a_first_token_in_common_are_left_as_they_were_packed():
    rows = [{"input_ids": [1, n, *range(50)], "labels": [1, n, *range(50)]} for n in range(4)]
    assert prefixes.shared(batch_of(rows, 128), 256) is None


@pytest.mark.parametrize("seed", range(5))
def test_a_group_stays_in_one_micro_batch(seed):
    batch = batch_of(related_examples(20, 15, seed), 32, group_size=2)
    groups = (batch.groups + 100 * np.arange(len(batch.groups))[:, None]).ravel()
    found = [set(groups[layout.origins]) for layout in prefixes.shared(batch, 32)]
    assert len(found) > 1 and sum(map(len, found)) == len(set().union(*found))


@pytest.mark.parametrize("window", [None, 5, 150])
@pytest.mark.parametrize("seed", range(4))
def test_both_kinds_of_attention_follow_the_tree(seed, window, monkeypatch):
    monkeypatch.setattr(PerExample, "BAND", [16, 128][seed % 2])
    (layout,) = prefixes.shared(batch_of(related_examples(10, 400, seed), 400), 4000)
    dense, tokens = torch.from_numpy(visible(layout, window)), len(layout.ends)

    assert_matches_mask(PerExample(layout.positions, layout.ends, window), dense)

    mask, index = flex(layout.positions, layout.ends, window).mask, torch.arange(tokens)
    needed = create_block_mask(lambda b, h, q, k: dense[q, k], 1, 1, tokens, tokens, device="cpu")
    assert (mask.to_dense() >= needed.to_dense()).all()
    assert torch.equal(mask.mask_mod(0, 0, index[:, None], index), dense)
    for row, count in enumerate(mask.full_kv_num_blocks[0, 0]):
        for column in mask.full_kv_indices[0, 0, row, :count]:
            assert dense[row * 128 : row * 128 + 128, column * 128 : column * 128 + 128].all()
