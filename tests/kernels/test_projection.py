import pytest
import torch

from titanlite.kernels import float8
from titanlite.kernels.lookup import lookup
from titanlite.kernels.matmul import _concatenated_products
from titanlite.kernels.projection import Map, project


def tensors(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def with_gradients(outputs, inputs):
    torch.manual_seed(1)
    return [*outputs, *torch.autograd.grad(outputs, inputs, [torch.randn_like(o) for o in outputs])]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dropout", [False, True])
def test_projections_with_and_without_an_adapter_equal_plain_matmuls(frozen, dropout):
    torch.manual_seed(0)
    x, other, q, k, v = tensors((9, 8), (9, 8), (6, 8), (4, 8), (5, 8))
    k_A, k_B, v_A, v_B = tensors((2, 8), (4, 2), (2, 8), (5, 2))
    q.requires_grad = k.requires_grad = v.requires_grad = not frozen
    inputs = [t for t in (x, q, k, v, k_A, k_B, v_A, v_B) if t.requires_grad] + [other] * dropout
    maps, read = [Map(q), Map(k, k_A, k_B), Map(v, v_A, v_B)], other if dropout else x
    plain = [x @ q.T, x @ k.T + 3 * read @ k_A.T @ k_B.T, x @ v.T + 3 * read @ v_A.T @ v_B.T]
    torch.testing.assert_close(
        with_gradients(project(x, maps, 3.0, other if dropout else None), inputs),
        with_gradients(plain, inputs),
        atol=1e-4,
        rtol=1e-5,
    )


def test_an_adapter_below_the_weights_rounding_step_still_acts():
    x, weight = torch.tensor([[1.0, -1.0]]).bfloat16(), torch.ones(1, 2).bfloat16()
    down, up = torch.eye(1, 2).bfloat16(), torch.full((1, 1), 2.0**-12).bfloat16()
    assert project(x, [Map(weight, down, up)])[0].item() == 2.0**-12  # W + BA would round to W.


def test_the_gpus_way_of_concatenating_products_equals_plain_matmuls():
    torch.manual_seed(0)
    lefts, rights = [torch.randn(9, 6), torch.randn(9, 4)], [torch.randn(6, 2), torch.randn(4, 2)]
    plain = torch.cat([lefts[0] @ rights[0], lefts[1] @ rights[1]], dim=1) * 0.5
    torch.testing.assert_close(_concatenated_products(lefts, rights, 0.5), plain)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_are_added_to_the_weights_sums_in_place_of_autograd(backend):
    torch.manual_seed(0)
    table, weight, down, up = tensors((7, 8), (6, 8), (2, 8), (6, 2))
    ids = torch.tensor([1, 5, 1, 0])
    plain = (table[ids] @ (weight + up @ down).T).square().sum()
    expected = torch.autograd.grad(plain, [table, weight, up])

    def loss(x):
        return project(x, [Map(weight, down, up)])[0].square().sum()

    for each in (table, weight, up):
        each.gradient_sum = torch.zeros(each.shape)
    loss = torch.compile(loss, backend=backend, fullgraph=True) if backend else loss
    for _ in range(2):
        loss(lookup(table, ids)).backward()

    for each, grad in zip((table, weight, up), expected, strict=True):
        assert each.grad is None
        torch.testing.assert_close(each.gradient_sum, 2 * grad, atol=1e-3, rtol=1e-5)


@pytest.fixture
def formats():
    return float8.find_formats(torch.device("cpu")) or pytest.skip("no float8 matmul on this CPU")


@pytest.mark.parametrize("kind", ["frozen", "quantized once", "adapted", "trained"])
@pytest.mark.parametrize("traced", [False, True])
def test_float8_is_within_its_rounding_of_plain_matmuls(formats, kind, traced):
    torch.manual_seed(0)
    x, down, up, *weights = tensors((32, 64), (2, 64), (48, 2), (48, 64), (16, 64))
    for weight in weights:
        weight.requires_grad = kind == "trained"
    maps, inputs = [Map(weight) for weight in weights], [x]
    plain = [x @ weight.T for weight in weights]
    if kind == "trained":
        inputs += weights
    elif kind == "quantized once":
        maps = [Map(w, quantized=float8.quantize(w, formats.values)) for w in weights]
    elif kind == "adapted":
        maps[0], plain[0] = Map(weights[0], down, up), plain[0] + 0.5 * x @ down.T @ up.T
    multiply = torch.compile(project, backend="aot_eager", fullgraph=True) if traced else project

    ours = with_gradients(multiply(x, maps, 0.5, None, formats), inputs)

    # e4m3 rounds a value by up to 2^-4 of itself, and e5m2 by 2^-3.
    for mine, exact in zip(ours, with_gradients(plain, inputs), strict=True):
        assert 0.01 < (mine - exact).norm() / exact.norm() < 0.08


def test_in_float8_a_huge_token_does_not_change_the_others(formats):
    torch.manual_seed(0)
    x, maps = torch.randn(16, 32), [Map(torch.randn(16, 32))]
    loud = torch.cat([x[:1] * 1e6, x[1:]])
    (before,), (after,) = project(x, maps, formats=formats), project(loud, maps, formats=formats)
    assert torch.equal(before[1:], after[1:])
