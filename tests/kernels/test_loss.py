import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from titanlite.kernels.loss import CrossEntropy


def case(tokens=37, vocabulary=53):
    torch.manual_seed(0)
    inputs = [torch.randn(tokens, width, requires_grad=True) for width in (3, 8)]
    weights = [torch.randn(vocabulary, width, requires_grad=True) for width in (3, 8)]
    labels = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, -100)
    return inputs, weights, labels


@pytest.mark.parametrize("chunk", [1, 8, 64])
def test_loss_gradients_and_hits_equal_plain_cross_entropy(chunk):
    inputs, weights, labels = case()
    logits = sum(x @ weight.T for x, weight in zip(inputs, weights, strict=True))
    labels[:5] = logits[:5].argmax(-1)
    theirs = F.cross_entropy(logits, labels, reduction="sum")

    ours, hits = CrossEntropy(chunk)(inputs, weights, labels)

    torch.testing.assert_close(ours, theirs)
    assert torch.equal(hits & (labels >= 0), logits.argmax(-1) == labels)
    torch.testing.assert_close(
        torch.autograd.grad(3 * ours, inputs + weights),
        torch.autograd.grad(3 * theirs, inputs + weights),
        atol=1e-4,
        rtol=1e-5,
    )


def test_no_tensor_holds_more_than_a_chunk_of_logits():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            out = operator(*args, **kwargs or {})
            self.size = max(self.size, out.numel() if torch.is_tensor(out) else 0)
            return out

    inputs, weights, labels = case(tokens=256, vocabulary=1000)
    with Largest() as largest:
        CrossEntropy(16)(inputs, weights, labels)[0].backward()
    assert largest.size == 16 * 1000


def test_a_head_with_a_gradient_sum_gets_its_gradient_there():
    (_, x), (_, weight), labels = case()
    expected = torch.autograd.grad(F.cross_entropy(x @ weight.T, labels, reduction="sum"), weight)
    weight.gradient_sum = torch.ones(weight.shape)

    CrossEntropy(8)([x], [weight], labels)[0].backward()

    assert weight.grad is None
    torch.testing.assert_close(weight.gradient_sum, 1 + expected[0])
    with pytest.raises(RuntimeError, match="scaled"):
        (2 * CrossEntropy(8)([x], [weight], labels)[0]).backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_any_function_of_the_log_probabilities_has_the_right_gradient(frozen):
    inputs, weights, labels = case()
    weights = [weight.requires_grad_(not frozen) for weight in weights]
    all_log_probs = sum(x @ w.T for x, w in zip(inputs, weights, strict=True)).log_softmax(1)
    theirs = -F.nll_loss(all_log_probs, labels, reduction="none")

    ours = CrossEntropy(8).log_probs(inputs, weights, labels)

    torch.testing.assert_close(ours.log_probs, theirs)
    torch.testing.assert_close(ours.entropy, -(all_log_probs.exp() * all_log_probs).sum(1))
    trained = inputs if frozen else inputs + weights
    torch.testing.assert_close(
        torch.autograd.grad(ours.log_probs.sin().sum(), trained),
        torch.autograd.grad(theirs.sin().sum(), trained),
        atol=1e-4,
        rtol=1e-5,
    )
