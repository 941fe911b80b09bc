import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from titanlite.data.prefixes import packed_ends
from titanlite.kernels.attention import EqualLengths, Flex, Masked, PerExample, first_visible


def packed_positions(seed, rows, seq_len):
    draw = np.random.default_rng(seed)
    positions = []
    for _ in range(rows):
        cuts = np.unique([0, *draw.integers(0, seq_len, draw.integers(0, 5)), seq_len])
        positions += [np.arange(length) for length in np.diff(cuts)]
    return np.concatenate(positions)


def visible(positions, window):
    example = torch.tensor(np.cumsum(positions == 0))
    distance = torch.arange(len(positions))[:, None] - torch.arange(len(positions))
    return (example[:, None] == example) & (distance >= 0) & (distance < (window or 10**9))


def plain(q, k, v, mask):
    k, v = (t.repeat_interleave(2, dim=1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), v)


def flex(positions, ends, window):
    return Flex(torch.from_numpy(positions), torch.from_numpy(ends), window)


def inputs(tokens):
    torch.manual_seed(0)
    return [torch.randn(tokens, heads, 16, requires_grad=True) for heads in (4, 2, 2)]


def assert_matches(attend, positions, window):
    assert_matches_mask(attend, visible(positions, window))


def assert_matches_mask(attend, mask):
    qkv = inputs(len(mask))
    ours, theirs = attend(*qkv), plain(*qkv, mask)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, qkv, weights)],
        [theirs, *torch.autograd.grad(theirs, qkv, weights)],
        atol=1e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("window", [None, 1, 37])
@pytest.mark.parametrize("seed", range(3))
def test_a_token_sees_its_own_example_up_to_the_window(seed, window, monkeypatch):
    monkeypatch.setattr(Masked, "BAND", 64)
    positions = packed_positions(seed, rows=2, seq_len=150)
    assert_matches(PerExample(positions, packed_ends(positions), window), positions, window)
    first = torch.from_numpy(first_visible(positions, window))
    assert_matches(Masked(first, 150), positions, window)


def test_whole_rows_are_causal_eager_and_traced():
    positions = np.tile(np.arange(40), 3)
    assert_matches(EqualLengths(40), positions, None)
    traced = torch.compile(lambda *qkv: EqualLengths(40)(*qkv), backend="aot_eager", fullgraph=True)
    assert_matches(traced, positions, None)


@pytest.mark.parametrize("seed", range(12))
def test_flex_visits_the_tiles_that_torch_finds_from_the_dense_mask(seed):
    window, seq_len = [None, 200, 300][seed % 3], [512, 450][seed % 2]
    positions = packed_positions(seed, 2, seq_len)
    dense, tokens = visible(positions, window), len(positions)
    ours = flex(positions, packed_ends(positions), window).mask
    theirs = create_block_mask(lambda b, h, q, k: dense[q, k], 1, 1, tokens, tokens, device="cpu")

    assert torch.equal(ours.to_dense(), theirs.to_dense())
    index = torch.arange(tokens)
    assert torch.equal(ours.mask_mod(0, 0, index[:, None], index), dense)
    # The kernel applies no mask in a tile that is listed as whole.
    for row, count in enumerate(ours.full_kv_num_blocks[0, 0]):
        for column in ours.full_kv_indices[0, 0, row, :count]:
            assert dense[row * 128 : row * 128 + 128, column * 128 : column * 128 + 128].all()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_gives_plain_attention_and_one_graph_for_any_packing():
    """The forward pass only: flex attention has no backward pass on a CPU."""
    graphs = []
    traced = torch.compile(
        lambda attend, *qkv: attend(*qkv),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=False,
    )
    for seed in range(3):
        positions = packed_positions(seed, rows=2, seq_len=128)
        attend = flex(positions, packed_ends(positions), 50)
        with torch.no_grad():
            qkv = [t.detach() for t in inputs(256)]
            expected = plain(*qkv, visible(positions, 50))
            torch.testing.assert_close(traced(attend, *qkv), expected, atol=1e-5, rtol=1e-4)
    assert len(graphs) == 1
